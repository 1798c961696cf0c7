"""Engram's tables, for V2's `engram_*` methods and V2.5's `EngramBuffer`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard
from deep_ep._common.checks import UsageError, expect, fail_together, matrix, positive, require
from deep_ep._common.events import EventHandle
from deep_ep._common.groups import GRANULE, TransferGroups, aligned
from deep_ep._common.streams import CommStreams, Launch
from tokenyard._drop_in import uncompiled

Fetched = tuple[Tensor, Tensor | None]

_SCALE_BYTES = 4
_ROW_ALIGNMENT = 16
_COPY_BYTES = 64 << 20
"""PyTorch stages a copy from the CPU to strided rows on the GPU, where a table may not fit."""


class Layout(NamedTuple):
    """A row is its data, then its scales. The layers follow each other."""

    entries: tuple[int, ...]
    hidden: int
    dtype: torch.dtype
    scales: int

    def checked(self) -> "Layout":
        require(self.entries, "num_entries_per_layer is empty, but must list at least one layer")
        for count in self.entries:
            positive("a layer's number of entries", count)
        positive("hidden", self.hidden)
        require(self.scales >= 0, f"num_sf_packs is {self.scales}, but must not be negative")
        require(
            not self.scales or self.data_bytes % _SCALE_BYTES == 0,
            f"hidden is {self.hidden}, but rows with scales must take a multiple of 4 bytes",
        )
        return self

    @property
    def data_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.data_bytes + self.scales * _SCALE_BYTES

    @property
    def stride(self) -> int:
        return aligned(self.row_bytes, _ROW_ALIGNMENT)

    @property
    def nbytes(self) -> int:
        return aligned(sum(self.entries) * self.stride, GRANULE)


def _copy(to: Tensor, source: Tensor) -> None:
    rows = max(1, _COPY_BYTES // to[0].nbytes)
    for part, values in zip(to.split(rows), source.detach().split(rows), strict=True):
        part.copy_(values)


def _wait_for(ready: EventHandle, fetched: Fetched) -> Fetched:
    ready.current_stream_wait()
    for tensor in fetched:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return fetched


class Tables:
    def __init__(self, groups: TransferGroups, peers: Any, on_host: bool) -> None:
        self._groups = groups
        self.group = groups.add(peers, lookups=True)
        # Across the network, it is the owner's own process that answers a lookup.
        groups.barrier_on_close = self.group if self.group.islands > 1 else None
        self._on_host = on_host or self.group.islands > 1
        self._storage: tokenyard.Storage | None = None
        self._layout: Layout | None = None
        self._tables: list[Tensor] = []
        self._scale_dtypes: list[torch.dtype] = []
        """Of each layer that has been written."""
        self._streams = CommStreams()  # its own, so that a dispatch does not queue behind lookups

    def arrange(self, layout: Layout) -> None:
        """Collective. The storage is kept if it is large enough."""
        self._groups.check_awake()
        self._tables, self._scale_dtypes, self._layout = [], [], None
        if self._storage is not None and self._storage.nbytes < layout.nbytes:
            self.group.barrier()
            self._groups.drop_storage(self._storage)
            self._storage = None
        if self._storage is None:
            self._storage = self._groups.add_storage(self.group, layout.nbytes, self._on_host)
        firsts = itertools.accumulate(layout.entries, initial=0)
        for count, first in zip(layout.entries, firsts, strict=False):
            rows = self._storage.tensor([count, layout.stride], torch.uint8, first * layout.stride)
            self._tables.append(rows[:, : layout.row_bytes])
        self._layout = layout

    def drop_tensors(self) -> None:
        self._tables = []

    def _arranged(self) -> tuple[Layout, tokenyard.Storage]:
        require(not self.group.closed, "the buffer has been destroyed")
        if self._layout is None or self._storage is None:
            raise UsageError("there are no tables yet: call set_config first")
        return self._layout, self._storage

    def _check_layer(self, layout: Layout, layer: int, data: Tensor, sf: Tensor | None) -> None:
        shape = [layout.entries[layer], layout.hidden]
        require(
            (list(data.shape), data.dtype) == (shape, layout.dtype),
            f"layer {layer}'s storage is {list(data.shape)} of {data.dtype}, but must be {shape} "
            f"of {layout.dtype}",
        )
        shape = [self.group.ranks * shape[0], layout.scales]
        require(
            sf is None or (list(sf.shape), sf.itemsize) == (shape, _SCALE_BYTES),
            f"layer {layer}'s sf is {sf is not None and (list(sf.shape), sf.dtype)}, but must be "
            f"{shape} of a four-byte dtype",
        )

    @uncompiled
    def write(self, storages: Sequence[Tensor], sfs: Sequence[Tensor] | None) -> None:
        """Collective. `sfs` have all ranks' scales, of which each keeps its own beside its rows."""
        layout, _ = self._arranged()
        with fail_together(self.group):
            layers, scaled = len(layout.entries), len(layout.entries) if layout.scales else 0
            counts = len(storages), 0 if sfs is None else len(sfs)
            require(
                counts == (layers, scaled),
                f"there are {counts[0]} storages and {counts[1]} sfs, but the configuration needs "
                f"{layers} and {scaled}",
            )
            parts = [
                (matrix("a storage", data), matrix("an sf", sfs[layer]) if sfs else None)
                for layer, data in enumerate(storages)
            ]
            for layer, part in enumerate(parts):
                self._check_layer(layout, layer, *part)
        self.group.barrier()
        for table, (data, sf) in zip(self._tables, parts, strict=True):
            with torch.inference_mode(table.is_inference()):
                _copy(table[:, : layout.data_bytes].view(layout.dtype), data)
                if sf is not None:
                    own = sf.narrow(0, self.group.rank * len(table), len(table))
                    _copy(table[:, layout.data_bytes :].view(sf.dtype), own)
        self.group.barrier()
        self._scale_dtypes = [torch.float32 if sf is None else sf.dtype for _, sf in parts]

    def _look_up(self, layer: int, indices: Tensor, column_major: bool) -> Fetched:
        (layout, storage), table = self._arranged(), self._tables[layer]
        if layout.scales:
            rows, scales = storage.lookup(
                table, indices, scales=layout.scales, column_major_scales=bool(column_major)
            )
            sf = scales.view(self._scale_dtypes[layer])
        else:
            rows, sf = storage.lookup(table, indices), None
        return rows.view(layout.dtype).flatten(1), sf

    @uncompiled
    def fetch(self, indices: Tensor, column_major: bool) -> list[Callable[[], Fetched]]:
        """Starts the lookups of all layers, and gives a hook for each that waits for its own."""
        layers = len(self._arranged()[0].entries)
        require(self._scale_dtypes, "the tables are empty: write them first")
        require(
            expect("indices", indices, Tensor).dim() == 3 and len(indices) == layers,
            f"indices has shape {list(indices.shape)}, but must be [{layers} layers, tokens, "
            "entries for each token]",
        )
        if indices.is_cuda:  # the caller may write to its own as soon as this returns
            indices = indices.clone(memory_format=torch.contiguous_format)
        hooks: list[Callable[[], Fetched]] = []
        with Launch(self._streams, self.group.device, asynchronous=True):
            for layer, wanted in enumerate(indices):
                fetched = self._look_up(layer, wanted, column_major)
                hooks.append(functools.partial(_wait_for, EventHandle(), fetched))
        return hooks
