"""How masked ranks and the rest agree on who comes back, through the process group's store.

Admissions are numbered. A masked rank knocks for the next one, and the first of the rest that has
waited long enough sets its terms for all.
"""

import json
import time
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store


class Door:
    def __init__(self, store: Store, rank: int, timeout: float) -> None:
        number = store.add(f"deep_ep/buffers/{rank}", 1)
        self.store = PrefixStore(f"deep_ep/{number}", store)
        self._rank, self._timeout = rank, timeout
        self._admission = 0

    def _wait(self, keys: list[str]) -> bool:
        start = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if waited > self._timeout:
                return False
            time.sleep(min(0.05, 0.001 + waited / 8))
        return True

    def _knock_of(self, rank: int) -> str:
        return f"{self._admission}/knocks/{rank}"

    def open(self, wanted: set[int], terms_for: Callable[[set[int]], Any]) -> Any:
        """Waits for `wanted`. Returns the terms for those that have come, the same on all ranks."""
        self._wait([self._knock_of(rank) for rank in wanted])
        came = {rank for rank in wanted if self.store.check([self._knock_of(rank)])}
        terms = self.store.compare_set(f"{self._admission}/terms", "", json.dumps(terms_for(came)))
        self._admission += 1
        return json.loads(terms)

    def knock(self) -> Any:
        """Returns the terms of an admission that this rank is part of, or None if none comes."""
        while True:
            key, knock = f"{self._admission}/terms", self._knock_of(self._rank)
            self.store.set(knock, "1")
            # Twice, since the rest may come late, and then wait as long for another rank.
            if not (self._wait([key]) or self._wait([key])):
                self.store.delete_key(knock)
                return None
            self._admission += 1
            terms = json.loads(self.store.get(key))
            if self._rank not in terms["without"]:
                return terms
