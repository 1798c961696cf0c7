"""Which masked ranks have gone for good, so that cleaning need not wait for them.

A masked rank still sends heartbeats, but only in the control group that it was last a member of. An
admission would end that group's monitors. So one that leaves ranks masked makes a new control
group, and the old one stays open to hear them.
"""

import contextlib
import json
from typing import Any

import tokenyard
from deep_ep._common.groups import Groups, Limits
from deep_ep._shrink.admission import Admissions
from deep_ep._shrink.masks import Masks
from tokenyard._drop_in import DropInGroup, all_gather, has_ended, this_process

CONTROL = Limits(1, 1, 1, 1)
_SILENT = ("frozen", "link")


class Exits:
    def __init__(self, masks: Masks, admissions: Admissions, controls: Groups) -> None:
        """Collective."""
        self._masks, self._admissions, self._controls = masks, admissions, controls
        islands = masks.control.island_of
        self._neighbours = [r for r, island in enumerate(islands) if island == islands[masks.rank]]
        """Their heartbeats say nothing of their links."""
        self._processes = self._all_gather(this_process())
        self._missed: dict[int, int] = {}
        """For each rank that has stayed masked through admissions, the number of the first."""
        self.former: dict[int, DropInGroup] = {}
        """The control groups that those admissions replaced, if this rank was a member."""

    def _all_gather(self, mine: object) -> list[Any]:
        def gather() -> list[bytes]:
            return all_gather(self._masks.control, json.dumps(mine).encode())

        return list(map(json.loads, self._masks.retry(gather)))

    def _probe(self, ranks: set[int]) -> tuple[set[int], set[int]]:
        """Those that are silent, and those that are heard. Some may be out of this rank's reach."""
        unheard, heard = self._masks.control.probe_excluded(ranks.difference(self._missed))
        for number, group in self.former.items():
            found = group.probe_excluded({r for r in ranks if self._missed.get(r) == number})
            unheard, heard = unheard | found[0], heard | found[1]
        return unheard, heard

    def worth_waiting_for(self, ranks: set[int], patient: bool, before: set[int]) -> set[int]:
        """Collective among the unmasked ranks, who all get the same answer.

        Never a rank that was masked for its exit, or whose exit is seen from its host. Unless
        `patient`, nor a silent one. Only those masked `before` this call can be asking already.
        """
        causes, asking = self._masks.causes, self._admissions.asking
        ended = {r for r in ranks if causes.get(r) == "exited" or has_ended(*self._processes[r])}
        silent: set[int] = set()
        back: set[int] = set()
        if not patient:
            silent = {rank for rank in ranks - ended if causes.get(rank) in _SILENT}
            back = asking(silent & before)
            unheard, heard = self._probe(ranks - ended - back)
            back |= heard - {rank for rank in self._neighbours if causes.get(rank) == "link"}
            back |= asking(unheard - silent)
            silent |= unheard
        everyones = self._all_gather([sorted(some) for some in (ended, silent, back)])
        ended, silent, back = (set().union(*some) for some in zip(*everyones, strict=True))
        alive = ranks - ended - (silent - back)
        if alive and silent - back and not any(self._all_gather(self._admissions.has_store())):
            return set()  # it has gone with a silent rank
        return alive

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
                self.former[decision["number"]] = old
        self._missed = dict(decision["missed"])
        self.former = {n: group for n, group in self.former.items() if n in self._missed.values()}
        for group in set(self._controls.made) - {masks.control, *self.former.values()}:
            self._controls.made.remove(group)
            with contextlib.suppress(tokenyard.Error), group.hurrying():
                group.close()
