"""Imports a framework's own modules, unchanged, without the rest of it."""

import contextlib
import importlib.abc
import importlib.util
import pathlib
import sys
from unittest import mock

import torch


class Absent(type):
    """Stands for whatever was imported from a stub. It can be named, but not used."""

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"{cls.__name__} is a stub")

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __bool__(cls):
        raise NotImplementedError(f"{cls.__name__} is a stub")


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, folder, packages, real, given):
        self.folder, self.packages, self.real, self.given = folder, packages, real, given

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in self.packages:
            return None
        if name in self.real:
            file = pathlib.Path(self.folder, *name.split(".")).with_suffix(".py")
            return importlib.util.spec_from_file_location(name, file)
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            if (child := f"{module.__name__}.{name}") in self.real or child in self.given:
                return importlib.import_module(child)
            return Absent(child, (), {})

        vars(module).update(self.given.get(module.__name__, {}), __getattr__=attribute)


def install(folder, real, given):
    """From now on, the modules in `real` come from `folder`, and the rest of their packages are
    stubs. `given` has those names of each stub that are to work."""
    if not any(isinstance(finder, Stubs) for finder in sys.meta_path):
        packages = {name.partition(".")[0] for name in (*real, *given)}
        sys.meta_path.insert(0, Stubs(folder, packages, real, given))


def returning(value):
    return lambda *arguments, **keywords: value


@contextlib.contextmanager
def cuda_on_cpu(**functions):
    """Without a GPU: makes tensors for "cuda" on the CPU, and replaces these of `torch.cuda`."""
    if torch.cuda.is_available():
        yield
        return

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            keywords = keywords or {}
            moved = {"device": "cpu"} if keywords.get("device") == "cuda" else {}
            return function(*arguments, **keywords | moved)

    with OnCpu(), contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, function))
        yield
