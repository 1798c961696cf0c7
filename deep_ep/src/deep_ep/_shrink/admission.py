"""How masked ranks and the rest agree on who comes back, through the process group's store.

Admissions are numbered. A masked rank asks to join the next one. The unmasked ranks wait for that,
and then the first writes the decision, which all of them follow. If the store has died with its
host, there is no decision, and nobody comes back.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import DistError

_GLANCE = 0.2
"""The seconds for which a silent rank's request is looked for."""
_SILENCE = 0.6
"""The seconds after which the monitors, when they hurry, take a rank for silent."""


def _returns(work: Callable[[], object], seconds: float) -> bool:
    """A call to a store in a frozen process, or on a lost host, may never end."""

    def run() -> None:
        with contextlib.suppress(DistError):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


class Admissions:
    def __init__(self, store: Store, rank: int, timeout: float) -> None:
        number = store.add(f"deep_ep/buffers/{rank}", 1)
        self.store = PrefixStore(f"deep_ep/{number}", store)
        self._rank, self.timeout = rank, timeout
        self.number = 0
        """Of the next admission."""

    def _wait(self, keys: list[str], seconds: float, pulse: str = "") -> bool:
        """A long step of the clock is time for which this process was stopped."""
        waited = 0.0
        while keys and not self.store.check(keys):
            if waited > seconds:
                return False
            if pulse:
                self.store.add(pulse, 1)
            before = time.monotonic()
            time.sleep(min(0.05, 0.001 + waited / 8))
            waited += min(time.monotonic() - before, 0.2)
        return True

    def _request_of(self, rank: int) -> str:
        return f"{self.number}/requests/{rank}"

    def asking(self, ranks: set[int]) -> set[int]:
        """Those whose pulse shows within a moment. A request alone may have outlived its rank."""
        found: set[int] = set()
        end = time.monotonic() + _GLANCE

        def look() -> None:
            first = {rank: self.store.add(f"pulses/{rank}", 0) for rank in ranks}
            while found != ranks and time.monotonic() < end:
                found.update([r for r in ranks if self.store.add(f"pulses/{r}", 0) > first[r]])
                time.sleep(_GLANCE / 20)

        _returns(look, _GLANCE)
        return found.copy()

    def has_store(self) -> bool:
        """False if it is silent."""
        return _returns(lambda: self.store.check([self._request_of(self._rank)]), _SILENCE)

    def may_decide(self, wanted: set[int]) -> bool | None:
        """Whether all of them ask within a short while, or the store has died. None if it is
        silent."""
        keys, late = [self._request_of(rank) for rank in wanted], []
        if not _returns(lambda: late.append(not self._wait(keys, _SILENCE)), 3 * _SILENCE):
            return None
        return not any(late)

    def decide(self, wanted: set[int], decision_for: Callable[[set[int]], Any]) -> Any:
        """Returns the decision on those of `wanted` that have asked, the same on all ranks."""
        with contextlib.suppress(DistError):
            came = {rank for rank in wanted if self.store.check([self._request_of(rank)])}
            decision = self.store.compare_set(
                f"{self.number}/decision", "", json.dumps(decision_for(came))
            )
            self.number += 1
            return json.loads(decision)
        return None

    def request(self) -> Any:
        """Returns the decision of an admission that includes this rank, or None if none comes."""
        with contextlib.suppress(DistError):
            while True:
                key, request = f"{self.number}/decision", self._request_of(self._rank)
                self.store.set(request, "1")
                # Twice, since the rest may come late, and then wait as long for another rank.
                if not self._wait([key], 2 * self.timeout, f"pulses/{self._rank}"):
                    self.store.delete_key(request)
                    break
                self.number += 1
                decision = json.loads(self.store.get(key))
                if self._rank not in decision["without"]:
                    return decision
        return None
