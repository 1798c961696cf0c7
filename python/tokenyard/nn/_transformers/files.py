"""A checkpoint's tensors, with the names and shapes that they have in a `transformers` model."""

import copy
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError
from tokenyard._experts.quantised import SUFFIXES


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, part: slice | None = None) -> Tensor:
        """A file stays mapped while it is open, and all that was read counts as memory in use."""
        with _open(self.path) as file:
            return file.get_tensor(self.key) if part is None else file.get_slice(self.key)[part]  # type: ignore[no-any-return]


def _open(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise ArgumentError(f"cannot read {path}: {error}") from error


def find_folder(source: str | os.PathLike[str]) -> Path:
    import huggingface_hub

    if Path(source).is_dir():
        return Path(source)
    try:
        # Not those in subfolders, where some repositories keep the weights again.
        only = {"allow_patterns": ["model*.safetensors", "*.json"], "ignore_patterns": ["*/*"]}
        return Path(huggingface_hub.snapshot_download(os.fspath(source), **only))  # type: ignore[call-overload]
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{source} is neither a folder nor on the hub: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ArgumentError(f"cannot read {path}: {error}") from error


def _stored_in(folder: Path) -> Iterator[Stored]:
    names, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / "model.safetensors").is_file():
        names = set(read_json(index).get("weight_map", {}).values())
    for path in (folder / name for name in sorted(names)):
        with _open(path) as file:
            for key in file.keys():  # noqa: SIM118
                yield Stored(path, key, tuple(file.get_slice(key).get_shape()))


class Source:
    """The stored tensors that make up one of the model's, or several if a converter splits them."""

    def __init__(self, model: Any, name: str, converter: Any) -> None:
        self.model, self.name, self.converter = model, name, converter
        self.parts: dict[str, list[Stored]] = defaultdict(list)

    @property
    def names(self) -> list[str]:
        targets = self.converter.target_patterns if self.converter else [""]
        return [self.name.replace(targets[0], target) for target in targets]

    def read(self) -> list[Tensor]:
        """One for each of `names`."""
        parts = {
            pattern: [each.read() for each in stored] for pattern, stored in self.parts.items()
        }
        return self._convert(parts, self.converter.operations if self.converter else [])

    def experts(self) -> list[list[int]]:
        """Those that each part has. An expert's own tensor has its id as the last number."""
        if not self._is_list():
            return [list(range(stored[0].shape[0])) for stored in self.parts.values()]
        parts = self.parts.values()
        return [[int(re.findall(r"\.(\d+)\.", each.key)[-1]) for each in part] for part in parts]

    def read_expert(self, expert: int, whole_shape: torch.Size) -> Tensor:
        """With a first dimension of 1."""
        parts, operations = {}, self.converter.operations if self.converter else []
        for pattern, stored in self.parts.items():
            one = (
                stored[expert].read()
                if self._is_list()
                else stored[0].read(slice(expert, expert + 1))
            )
            parts[pattern] = [one]
            if stored[0].shape == whole_shape:  # these would compare it with one expert's shape
                operations = [each for each in operations if not getattr(each, "check_dims", False)]
        return self._convert(parts, operations)[0]

    def _is_list(self) -> bool:
        operations = self.converter.operations if self.converter else ()
        return any(type(operation).__name__ == "MergeModulelist" for operation in operations)

    def _convert(self, parts: dict[str, list[Tensor]], operations: list[Any]) -> list[Tensor]:
        if not operations:
            return next(iter(parts.values()))
        converter = copy.deepcopy(self.converter)
        converter.operations = operations
        for pattern, tensors in parts.items():
            for tensor in tensors:
                converter.add_tensor(self.name, pattern, pattern, tensor)
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return [value[0] if isinstance(value, list) else value for value in results.values()]


def find_sources(model: Any, folder: Path) -> dict[str, Source]:
    """By name in the model. A quantised weight's other tensors are converted as the weight is."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    expected, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    sources: dict[str, Source] = {}
    for stored in sorted(_stored_in(folder), key=lambda each: loading.dot_natural_key(each.key)):
        suffix = next((s for s in SUFFIXES if stored.key.endswith(s)), "")
        key = stored.key.removesuffix(suffix)
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        converter = by_pattern[pattern] if pattern and suffix in ("", "_scale_inv") else None
        source = sources.setdefault(name + suffix, Source(model, name, converter))
        source.parts[pattern or key].append(stored)
    return sources
