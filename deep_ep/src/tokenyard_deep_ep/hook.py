"""The import hook that makes `import deep_ep` find Tokenyard's.

Every build of DeepEP installs into the folder `deep_ep`, and pip lets them overwrite and delete
each other's files. So the wheel has ours inside this package, where only the hook finds it.

A `.pth` file imports this module into every interpreter, so it imports next to nothing itself.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_VARIABLE = "TOKENYARD_DEEP_EP"
_MODULES = ("deep_ep", "deep_ep_cpp", "hybrid_ep_cpp")


class _Finder:
    """Answers for top-level modules. Submodules follow from `__path__`, so builds never mix."""

    def __init__(self) -> None:
        self._is_on: bool | None = None
        """Settled by the first import, for the life of the process."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        if self._is_on is None:
            self._is_on = _is_switched_on()
            _log(self._is_on)
        return _own(name) if self._is_on else None


_FINDER = _Finder()


def install() -> None:
    """Repeatable, since Python may read a `.pth` file twice."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def diagnose() -> list[str]:
    """For `tokenyard doctor`: what `import deep_ep` gives, and then any advice."""
    if _FINDER not in sys.meta_path:
        found = _without_hook()
        advice = (
            "The import hook is not active: Python reads .pth files only in site-packages. Install "
            f"there, or put {os.path.dirname(__file__)} on PYTHONPATH."
        )
        return [_describe(found)] if found == _own("deep_ep") else [_describe(found), advice]
    try:
        is_on = _is_switched_on()
    except ValueError as error:
        return ["fails", f"{error}."]
    lines, other = [_verdict(is_on)], _other()
    if other and not other.origin:
        lines.append(
            "Another build has lost its __init__.py. To compare with it, repair it: "
            "pip install --force-reinstall --no-deps ITS_NAME"
        )
    return lines


def _is_switched_on() -> bool:
    """It raises no `ImportError`, which frameworks would take for a missing DeepEP."""
    value = os.environ.get(_VARIABLE) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{_VARIABLE} is {value!r}, but must be 0 or 1")
    return value == "1"


def _own(name: str) -> ModuleSpec | None:
    """An editable install leaves the modules beside this package, as they are in the source."""
    here = os.path.dirname(__file__)
    return PathFinder.find_spec(name, [here, os.path.dirname(here)])


def _without_hook() -> ModuleSpec | None:
    finders = (f for f in sys.meta_path if f is not _FINDER and hasattr(f, "find_spec"))
    return next(filter(None, (finder.find_spec("deep_ep", None) for finder in finders)), None)


def _other() -> ModuleSpec | None:
    spec = _without_hook()
    return None if spec == _own("deep_ep") else spec


def _describe(spec: ModuleSpec | None) -> str:
    if not (spec and spec.origin):
        return "missing"
    whose = "Tokenyard's" if spec == _own("deep_ep") else "another build"
    return f"{whose}, in {os.path.dirname(spec.origin)}"


def _verdict(is_on: bool) -> str:
    if not is_on:
        return f"{_describe(_without_hook())}, since {_VARIABLE}=0"
    own, other = _describe(_own("deep_ep")), _other()
    return f"{own}; {_VARIABLE}=0 gives {_describe(other)}" if other and other.origin else own


def _log(is_on: bool) -> None:
    """Logging shows only warnings by default, so it is one whenever there was a choice."""
    import logging

    other = _other()
    level = logging.INFO if is_on and not (other and other.origin) else logging.WARNING
    logging.getLogger("tokenyard").log(level, "deep_ep is %s", _verdict(is_on))
