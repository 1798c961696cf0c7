"""What `enable_shrink` adds to a buffer: memory that is made among the unmasked ranks alone, and
that a rank catches up on when it is unmasked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import tokenyard
from deep_ep._common.checks import check_not_capturing, lacking, require
from deep_ep._common.groups import Groups, Limits, Route, default_device, place_in
from deep_ep._common.zero_copy import Stage, Staging
from deep_ep._shrink.admission import Door
from deep_ep._shrink.masks import Masks
from deep_ep._shrink.retry import call_roll

_JOINING = 5.0
"""Beyond the timeout. It is less than the 10 s that a recovery allows, so that a rank that waits
for a dead one to join is in time for that."""

Place = Callable[[Any], tokenyard.Rendezvous]
"""Where the ranks meet, given those that do not come."""


class _MaskedGroups(Groups):
    def __init__(self, masks: Masks, place: Place, lanes: int, route: Route, timeout: float):
        super().__init__(None, lanes, route, timeout, timeout + _JOINING)
        self._masks, self._place, self._first = masks, place, route == "direct"

    def _grow(self, device: torch.device, needed: Limits) -> tokenyard.Group:
        call_roll(self._masks)
        return self._masks.survive(
            lambda: self.add(self._place(self._masks.masked), device, needed)
        )

    def add(
        self, team: Any, device: torch.device, needed: Limits, joins: bool = False
    ) -> tokenyard.Group:
        """The latest low-latency group recovers first: a rank that is in a call notices that."""
        group, groups = super().add(team, device, needed, joins), self._masks.groups
        groups.insert(0 if self._first else len(groups) - 1, group)
        return group


class _MaskedStaging(Staging):
    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self._masks = masks

    def _grow(self, group: tokenyard.Group, nbytes: int) -> Stage:
        call_roll(self._masks)
        return self._masks.survive(partial(self.add, group, nbytes))

    def _acquire(self, stage: Stage, shape: torch.Size) -> None:
        self._masks.survive(partial(super()._acquire, stage, shape))


class Shrink:
    def __init__(self, team: Any, timeout: float) -> None:
        if not isinstance(team, dist.ProcessGroup) or team.name().lower() == "mpi":
            raise lacking("enable_shrink over MPI, which ends a job that loses a rank")
        rank, ranks = place_in(team)
        self._timeout = timeout
        self._door = Door(team.get_group_store(), rank, timeout)
        self._place = partial(tokenyard.Rendezvous, self._door.store, rank, ranks)
        self._pools: list[Groups] = []
        self.roll = Groups(team, 1, "direct", timeout)
        """Ranks can fail before the first call has made a group. This one needs no GPU."""
        self.masks = Masks(rank, ranks, self.roll.covering(torch.device("cpu"), Limits(1, 1, 1, 1)))
        self.staging = _MaskedStaging(self.masks)

    def groups(self, lanes: int, route: Route) -> Groups:
        self._pools.append(_MaskedGroups(self.masks, self._place, lanes, route, self._timeout))
        return self._pools[-1]

    def mask(self, ranks: set[int]) -> None:
        masks = self.masks
        check_not_capturing(default_device(), "mask a rank", "make it before or after")
        if not ranks <= masks.masked and masks.rank not in masks.masked:
            with masks.unless_masked():
                masks.recover(ranks)

    def unmask(self, ranks: set[int]) -> None:
        masks = self.masks
        check_not_capturing(default_device(), "unmask a rank", "make it before or after")
        masks.catch_up()
        with masks.unless_masked():
            call_roll(masks)  # a rank that has been silent does not yet know that it is masked
        if not ranks & masks.masked or masks.rank in masks.masked - ranks:
            return
        require(not masks.unfinished, "a rank cannot be unmasked while a hook is pending")
        if masks.rank not in masks.masked:
            terms = self._door.open(ranks & masks.masked, self._terms)
        elif (terms := self._door.knock()) is None:
            raise tokenyard.PeerError(f"no other rank has unmasked rank {masks.rank}", masks.rank)
        if set(terms["without"]) == masks.masked:
            return
        try:
            self._admit(terms)
        except tokenyard.PeerError:
            masks.check_unmasked()
            masks.recover(())  # some of the groups may have taken the ranks back

    def _terms(self, came: set[int]) -> dict[str, Any]:
        def describe(group: tokenyard.Group) -> tuple[str, Limits, list[int]]:
            limits = Limits(group.hidden, group.num_experts, group.top_k, group.max_tokens)
            return group.device.type, limits, self.staging.sizes(group)

        pools = [[describe(group) for group in pool.made] for pool in self._pools]
        return {"without": sorted(self.masks.masked - came), "pools": pools}

    def _admit(self, terms: dict[str, Any]) -> None:
        place, patience = self._place(terms["without"]), self._timeout + _JOINING
        self.masks.roll.admit(place, join_timeout=patience)
        for pool, described in zip(self._pools, terms["pools"], strict=True):
            for index, (kind, limits, stages) in enumerate(described):
                if index < len(pool.made):
                    pool.made[index].admit(place, join_timeout=patience)
                else:
                    device = default_device() if kind == "cuda" else torch.device(kind)
                    pool.add(place, device, Limits(*limits), joins=True)
                group = pool.made[index]
                for nbytes in stages[len(self.staging.sizes(group)) :]:
                    self.staging.add(group, nbytes)
        self.staging.release()
        self.masks.note(terms["without"])
