"""What `enable_shrink` adds to a buffer. Memory is allocated among the unmasked ranks alone, and a
rank that is unmasked allocates what it has missed."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import tokenyard
from deep_ep._common.checks import check_not_capturing, require, unsupported
from deep_ep._common.groups import Groups, Limits, Route, default_device
from deep_ep._common.peers import rank_and_size, shared_store
from deep_ep._common.zero_copy import Staging, StagingBuffer
from deep_ep._shrink.admission import Admissions
from deep_ep._shrink.exits import CONTROL, Exits
from deep_ep._shrink.masks import Masks
from deep_ep._shrink.retry import check_members
from tokenyard._drop_in import DropInGroup

_JOINING = 5.0
"""Seconds for ranks to join, beyond the timeout. A recovery allows 10, so a rank that has waited
for a dead one to join is still in time for it."""

MakeRendezvous = Callable[[Any], tokenyard.Rendezvous]
"""Makes a rendezvous without the given ranks."""


class _MaskedGroups(Groups):
    def __init__(
        self, masks: Masks, place: MakeRendezvous, lanes: int, route: Route, timeout: float
    ):
        super().__init__(None, lanes, route, timeout, timeout + _JOINING)
        self._masks, self._place, self._first = masks, place, route == "direct"

    def _grow(self, device: torch.device, needed: Limits) -> DropInGroup:
        check_members(self._masks)
        return self._masks.retry(lambda: self.add(self._place(self._masks.masked), device, needed))

    def add(
        self, peers: Any, device: torch.device, needed: Limits, joins: bool = False
    ) -> DropInGroup:
        """The latest low-latency group recovers first, since a rank may be waiting in its call."""
        group, groups = super().add(peers, device, needed, joins), self._masks.groups
        groups.insert(0 if self._first else len(groups) - 1, group)
        self._masks.query()  # loads its kernel now: later, that could wait for a call that waits
        return group


class _MaskedStaging(Staging):
    def __init__(self, masks: Masks) -> None:
        super().__init__()
        self._masks = masks

    def _grow(self, group: tokenyard.Group, nbytes: int) -> StagingBuffer:
        check_members(self._masks)
        return self._masks.retry(partial(self.add, group, nbytes))

    def _acquire(self, stage: StagingBuffer, shape: torch.Size) -> None:
        self._masks.retry(partial(super()._acquire, stage, shape))


class Shrink:
    def __init__(self, peers: Any, timeout: float) -> None:
        if hasattr(peers, "Get_rank") or (
            type(peers) is dist.ProcessGroup and peers.name() == "mpi"
        ):
            raise unsupported("enable_shrink over MPI, which ends a job that loses a rank")
        rank, ranks = rank_and_size(peers)
        self._timeout = timeout
        self._admissions = Admissions(shared_store(peers, "enable_shrink"), rank, timeout)
        self._place = partial(tokenyard.Rendezvous, self._admissions.store, rank, ranks)
        self._pools: list[Groups] = []
        self.control = Groups(peers, 1, "direct", timeout, timeout + _JOINING)
        """A group on the CPU, which finds ranks that fail before any call has made another."""
        self.masks = Masks(rank, ranks, self.control.at_least(torch.device("cpu"), CONTROL))
        self._exits = Exits(self.masks, self._admissions, self.control)
        self.staging = _MaskedStaging(self.masks)

    def groups(self, lanes: int, route: Route) -> Groups:
        self._pools.append(_MaskedGroups(self.masks, self._place, lanes, route, self._timeout))
        return self._pools[-1]

    def mask(self, ranks: set[int]) -> None:
        masks = self.masks
        check_not_capturing(default_device(), "mask a rank", "make it before or after")
        masks.resume()
        if not ranks <= masks.masked and masks.rank not in masks.masked:
            with masks.unless_masked():
                masks.recover(ranks)

    def unmask(self, ranks: set[int], patient: bool) -> None:
        """Only if `patient` does it wait for ranks that have no heartbeat, or had none."""
        masks, exits = self.masks, self._exits
        check_not_capturing(default_device(), "unmask a rank", "make it before or after")
        before = masks.masked
        with contextlib.nullcontext() if patient else exits.hurrying():
            with masks.unless_masked():
                masks.catch_up()
                check_members(masks)  # a rank that was silent does not yet know that it is masked
            wanted = ranks & masks.masked
            if not wanted or masks.rank in masks.masked - ranks:
                return
            require(not masks.unfinished, "a rank cannot be unmasked while a hook is pending")
            is_masked = masks.rank in masks.masked
            findings = None if patient or is_masked else exits.look(wanted, before)
        if not is_masked:
            wanted = exits.wait_for(wanted - exits.lost(findings, wanted) if findings else wanted)
            decision = self._admissions.decide(wanted, self._decision) if wanted else None
        elif (decision := self._admissions.request()) is None:
            raise tokenyard.PeerError(f"no other rank has unmasked rank {masks.rank}", masks.rank)
        if decision is None or set(decision["without"]) == masks.masked:
            return
        try:
            self._admit(decision)
        except tokenyard.PeerError:
            masks.check_unmasked()
            masks.recover(())  # some of the groups may have taken the ranks back

    def _decision(self, came: set[int]) -> dict[str, Any]:
        def describe(group: tokenyard.Group) -> tuple[str, Limits, list[int]]:
            limits = Limits(group.hidden, group.num_experts, group.top_k, group.max_tokens)
            return group.device.type, limits, self.staging.sizes(group)

        pools = [[describe(group) for group in pool.made] for pool in self._pools]
        without = self.masks.masked - came
        return {"without": sorted(without), "pools": pools, **self._exits.history(without)}

    def _admit(self, decision: dict[str, Any]) -> None:
        place, patience = self._place(decision["without"]), self._timeout + _JOINING
        for pool, described in zip(self._pools, decision["pools"], strict=True):
            for index, (kind, limits, stages) in enumerate(described):
                if index < len(pool.made):
                    pool.made[index].admit(place, join_timeout=patience)
                else:
                    device = default_device() if kind == "cuda" else torch.device(kind)
                    pool.add(place, device, Limits(*limits), joins=True)
                group = pool.made[index]
                for nbytes in stages[len(self.staging.sizes(group)) :]:
                    self.staging.add(group, nbytes)
        self._exits.admit(place, patience, decision)
        self.staging.release()
        self.masks.set_masked(decision["without"])
