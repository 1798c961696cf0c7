"""Which masked ranks have gone for good, so that unmasking need not wait for them."""

import json
from collections.abc import Callable
from typing import Any

from deep_ep._shrink.masks import Masks
from tokenyard._drop_in import all_gather, has_ended, this_process

_SILENT = ("frozen", "link")

Asking = Callable[[set[int]], set[int]]
"""Picks the ranks that are asking to be unmasked."""


class Exits:
    def __init__(self, masks: Masks) -> None:
        """Collective."""
        self._masks = masks
        self._processes = self._all_gather(this_process())

    def _all_gather(self, mine: object) -> list[Any]:
        return list(map(json.loads, all_gather(self._masks.control, json.dumps(mine).encode())))

    def among(self, ranks: set[int], asking: Asking | None) -> set[int]:
        """Collective among the unmasked ranks, who all get the same answer.

        A rank may have been masked for its exit. One that exits later is seen only from its host.
        With `asking`, one counts too if it was masked for its silence or has since fallen silent,
        unless that finds it back already.
        """
        causes = self._masks.causes
        ended = {r for r in ranks if causes.get(r) == "exited" or has_ended(*self._processes[r])}
        silent: set[int] = set()
        back: set[int] = set()
        if asking:
            silent = {rank for rank in ranks - ended if causes.get(rank) in _SILENT}
            unheard, back = self._masks.control.probe_excluded(ranks - ended - silent)
            silent |= unheard
            back |= asking(silent)
        mine = [sorted(some) for some in (ended, silent, back)]
        everyones = self._masks.retry(lambda: self._all_gather(mine))
        ended, silent, back = (set().union(*some) for some in zip(*everyones, strict=True))
        return ranks & (ended | (silent - back))
