"""Which masked ranks have gone for good, so that cleaning need not wait for them.

A masked rank still sends heartbeats, but only in the control group that it was last a member of. An
admission would end that group's monitors. So one that leaves ranks masked makes a new control
group, and the old one stays open to hear them.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import tokenyard
from deep_ep._common.groups import Groups, Limits
from deep_ep._shrink.admission import Admissions
from deep_ep._shrink.masks import Masks
from tokenyard._drop_in import DropInGroup, all_gather, has_ended, this_process

CONTROL = Limits(1, 1, 1, 1)
_SILENT = ("frozen", "link")
_LONGEST_ROUND = 2.0
"""Any more seconds are time for which this process was stopped."""


def _gather(group: DropInGroup, mine: object) -> list[Any]:
    return list(map(json.loads, all_gather(group, json.dumps(mine).encode())))


def _unite(findings: list[Any]) -> list[set[int]]:
    return [set().union(*some) for some in zip(*findings, strict=True)]


class Exits:
    def __init__(self, masks: Masks, admissions: Admissions, controls: Groups) -> None:
        """Collective."""
        self._masks, self._admissions, self._controls = masks, admissions, controls
        islands = masks.control.island_of
        self._neighbours = [r for r, island in enumerate(islands) if island == islands[masks.rank]]
        """Their heartbeats say nothing of their links."""
        self._processes = _gather(masks.control, this_process())
        self._missed: dict[int, int] = {}
        """For each rank that has stayed masked through admissions, the number of the first."""
        self._former: dict[int, DropInGroup] = {}
        """The control groups that those admissions replaced, if this rank was a member."""

    def _all_gather(self, mine: object) -> list[Any]:
        return self._masks.retry(lambda: _gather(self._masks.control, mine))

    @contextlib.contextmanager
    def hurrying(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for group in (*self._masks.groups, *self._former.values()):
                stack.enter_context(group.hurrying())
            yield

    def _probe(self, ranks: set[int]) -> list[set[int]]:
        """Those that are gone, are silent, and are heard. Some may be out of this rank's reach."""
        causes = self._masks.causes
        ended = {r for r in ranks if causes.get(r) == "exited" or has_ended(*self._processes[r])}
        found = [
            group.probe_excluded({r for r in ranks - ended if self._missed.get(r) == number})
            for number, group in ((None, self._masks.control), *self._former.items())
        ]
        gone, silent, heard = _unite(found)
        return [ended | gone, silent, heard]

    def look(self, ranks: set[int], before: set[int]) -> list[set[int]]:
        """While `hurrying`: those that this rank finds gone, silent and alive.

        A rank's heartbeats may lag behind its repaired link, so its request counts too. One that
        was not masked `before` this cleaning has had no time for that.
        """
        causes, asking = self._masks.causes, self._admissions.asking
        were_silent = {rank for rank in ranks if causes.get(rank) in _SILENT}
        alive = asking(were_silent & before)
        gone, silent, heard = self._probe(ranks - alive)
        alive |= heard - {rank for rank in self._neighbours if causes.get(rank) == "link"}
        return [gone, silent | were_silent, alive | asking(silent - were_silent)]

    def lost(self, findings: list[set[int]], ranks: set[int]) -> set[int]:
        """Collective among the unmasked ranks: those of `ranks` that cannot come back."""
        gone, silent, alive = _unite(self._all_gather([sorted(some) for some in findings]))
        lost = gone | (silent - alive)
        may_lack_store = ranks - lost and lost - gone  # a silent rank may be its server
        if may_lack_store and not any(self._all_gather(self._admissions.has_store())):
            return ranks
        return lost

    def wait_for(self, ranks: set[int]) -> set[int]:
        """Likewise: waits until they ask to be unmasked. Returns those that have not exited,
        or none if the store has fallen silent."""
        waited, is_over = 0.0, False
        while ranks and not is_over:
            began = time.monotonic()
            with self.hurrying():
                gone = self._probe(ranks)[0]
                came = self._admissions.may_decide(ranks - gone)
            waited += min(time.monotonic() - began, _LONGEST_ROUND)
            is_over = bool(came) or waited > self._admissions.timeout
            votes = self._all_gather([is_over, came is not None, sorted(gone)])
            ends, has_store, exited = zip(*votes, strict=True)
            is_over, ranks = any(ends), ranks.difference(*exited) if any(has_store) else set()
        return ranks

    def history(self, without: set[int]) -> dict[str, Any]:
        """For the decision on the next admission, since a masked rank has not kept it."""
        number = self._admissions.number
        return {"number": number, "missed": [(r, self._missed.get(r, number)) for r in without]}

    def admit(self, place: tokenyard.Rendezvous, patience: float, decision: dict[str, Any]) -> None:
        """Collective: admits ranks to the control group, or replaces it."""
        masks, old = self._masks, self._masks.control
        if not place.without:
            old.admit(place, join_timeout=patience)
        else:
            masks.groups[-1] = self._controls.add(place, old.device, CONTROL)
            if masks.rank not in masks.masked:
                self._former[decision["number"]] = old
        self._missed = dict(decision["missed"])
        self._former = {n: group for n, group in self._former.items() if n in self._missed.values()}
        for group in set(self._controls.made) - {masks.control, *self._former.values()}:
            self._controls.made.remove(group)
            with contextlib.suppress(tokenyard.Error), group.hurrying():
                group.close()
