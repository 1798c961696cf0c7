"""Memory of the same size on every rank, and the transfers that work on it."""

import contextlib
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tokenyard._errors import ArgumentError, ArgumentTypeError, Error
from tokenyard._runtime import checks
from tokenyard._runtime.checks import Tensors, budget, named, natural, uncompiled
from tokenyard._runtime.lifetime import Owner, SharedMemory
from tokenyard._runtime.limits import MEMORIES, MOST_BYTES, SUMMABLE
from tokenyard._transfers.lookup import look_up
from tokenyard._transfers.replicas import describe

Memory = Literal["device", "host"] | None

_ALL_GATHER, _REDUCE_SCATTER, _ALL_REDUCE = range(3)


def _read_scale(scale: Any) -> float:
    if not isinstance(scale, int | float):
        raise ArgumentTypeError(f"scale must be a number, but is {scale!r}")
    return array("f", [scale])[0]


class Storage(SharedMemory):
    """Memory that the whole group can reach, from `Group.create_storage`. It starts as zeros.

    Every rank must put a tensor at the same offset. All calls but `lookup` are collective. They run
    on the current stream, work in place, and have no gradient. Each takes `sms`, its SM budget.

    It lasts until `close`, or the group's. Its tensors stay valid for as long as you keep them.
    """

    def __init__(self, owner: Owner | None, size: "int | Storage", memory: Memory) -> None:
        super().__init__(owner, "storage_create", lambda: self._read_request(size, memory))

    def _read_request(self, size: "int | Storage", memory: Memory) -> tuple[int, int, object]:
        if checks.is_capturing(self._device):
            raise ArgumentError("cannot create a storage during the capture of a graph")
        if not isinstance(size, Storage):
            return (
                natural("nbytes", size, MOST_BYTES),
                checks.word("memory", memory, MEMORIES),
                None,
            )
        if memory is not None:
            raise ArgumentError(f"memory is {memory!r}, but a shared storage stays where it is")
        size._memory()
        return size.nbytes, 0, size._handle

    def _memory(self) -> Tensor:
        if self._bytes is None:
            raise ArgumentError("the storage is closed")
        return self._bytes

    @uncompiled
    def tensor(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
        """A contiguous tensor on the group's device that starts `offset` bytes into the storage.

        Autograd does not take it for a view, so a write to one does not spoil another's backward.
        """
        if not isinstance(shape, Sequence) or not isinstance(dtype, torch.dtype):
            raise ArgumentTypeError(f"expected a shape and a dtype, but got {shape!r}, {dtype!r}")
        sizes = [natural("a size in shape", size, MOST_BYTES) for size in shape]
        first, misfit = divmod(natural("offset", offset, MOST_BYTES), dtype.itemsize)
        if misfit:
            raise ArgumentError(f"offset is {offset}, but must be a multiple of {dtype.itemsize}")
        if (end := offset + math.prod(sizes) * dtype.itemsize) > self.nbytes:
            raise ArgumentError(
                f"{sizes} of {dtype} at offset {offset} ends at byte {end}, but the storage has "
                f"{self.nbytes}"
            )
        memory = self._memory()
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        return memory.new_empty(0, dtype=dtype).set_(
            memory.untyped_storage(), first, sizes, strides
        )

    def offset_of(self, tensor: Tensor) -> int | None:
        """The bytes from the storage's start to a tensor's, or None if it lies elsewhere."""
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"expected a tensor, but got a {type(tensor)}")
        if tensor.device != self._device or tensor.layout != torch.strided:
            return None
        # An empty tensor has no address of its own.
        start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
        offset = int(start - self._start)
        return offset if 0 <= offset < self.nbytes + (tensor.numel() == 0) else None

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """If the block fails, so does the call on the other ranks, which then stay in step."""
        try:
            self._memory()
            yield
        except Exception as error:
            if isinstance(error, Error):
                error.rank = self._rank
            with contextlib.suppress(Error):
                self._native.abandon()
            raise

    def _buckets(self, given: Any, shards: int, *dtypes: torch.dtype) -> list[Tensor]:
        buckets = []
        for name, value in named("buckets", given):
            buckets.append(self._inside(name, checks.target(name, value, self._device, dtypes)))
            if value.numel() % shards:
                raise ArgumentError(
                    f"{name} has {value.numel()} elements, which do not make {shards} equal shards"
                )
        return buckets

    def _shards(self, given: Any, buckets: list[Tensor]) -> tuple[Tensor, ...]:
        items = named("shards", given)
        if len(items) != len(buckets):
            raise ArgumentError(f"there are {len(items)} shards for {len(buckets)} buckets")
        shards = [
            checks.source(name, value, self._device, [bucket.dtype])
            for (name, value), bucket in zip(items, buckets, strict=True)
        ]
        for (name, shard), bucket in zip(items, buckets, strict=True):
            if shard.numel() * self._ranks != bucket.numel():
                raise ArgumentError(
                    f"{name} has {shard.numel()} elements, but its bucket has "
                    f"{bucket.numel() // self._ranks} for each rank"
                )
        return tuple(shards)

    @uncompiled
    def all_gather(
        self, buckets: Tensors, shards: Tensors | None = None, *, sms: int | None = None
    ) -> None:
        """Cuts each bucket into a shard for each rank, and fills shard `r` with rank `r`'s.

        Args:
            buckets: a tensor in the storage, or up to 64, of any dtypes.
            shards: this rank's, which may lie anywhere. By default they are already in place.
        """
        with self._checking():
            wholes, most = self._buckets(buckets, self._ranks), budget(sms)
            parts = () if shards is None else self._shards(shards, wholes)
        self._native.collective(_ALL_GATHER, self._handle, _pack(wholes, parts), 0, 0, most, parts)

    def _sum(self, kind: int, given: Tensors, shards: int, scale: float, sms: int | None) -> None:
        with self._checking():
            buckets = self._buckets(given, shards, *SUMMABLE)
            dtype = SUMMABLE[checks.common_dtype("buckets", buckets)]
            factor, most = _read_scale(scale), budget(sms)
        self._native.collective(kind, self._handle, _pack(buckets, ()), dtype, factor, most, ())
        if factor == 0:  # the library reads 0 as its default, 1
            for bucket in buckets:
                bucket.detach().flatten().tensor_split(shards)[self._rank % shards].mul_(factor)

    @uncompiled
    def reduce_scatter(
        self, buckets: Tensors, *, scale: float = 1.0, sms: int | None = None
    ) -> None:
        """Rank `r` gets `scale` times the ranks' sum in shard `r`. The rest stays as it was.

        Buckets have one dtype: bfloat16, float16 or float32. Sums run in float32 in rank order, and
        are rounded once, so their bits are the same on any device and network.
        """
        self._sum(_REDUCE_SCATTER, buckets, self._ranks, scale, sms)

    @uncompiled
    def all_reduce(self, buckets: Tensors, *, scale: float = 1.0, sms: int | None = None) -> None:
        """As `reduce_scatter`, but every rank gets the whole sum, and buckets may have any size."""
        self._sum(_ALL_REDUCE, buckets, 1, scale, sms)

    @uncompiled
    def prefetch_weights(
        self, replicas: Tensors, originals: Tensors, mapping: Tensor, *, sms: int | None = None
    ) -> None:
        """Copies experts' weights to the spare slots that stand in for them on other ranks.

        Args:
            replicas: [spares, ...] in the storage, or up to 16 such tensors.
            originals: [this rank's experts, ...] for each of those, anywhere, with as many bytes
                for an expert. All ranks have as many experts.
            mapping: int32 [ranks, spares], equal on all ranks: what each slot holds, as
                `owner * experts + index`, or -1 to leave it alone. An owner is on the same island.
        """
        with self._checking():
            arguments = describe(self, replicas, originals, mapping, sms, adds=False)
        self._native.replicas(False, self._handle, *arguments)

    @uncompiled
    def reduce_gradients(
        self, replicas: Tensors, originals: Tensors, mapping: Tensor, *, sms: int | None = None
    ) -> None:
        """The reverse: adds each replica to its original, in float32 and in `mapping`'s order."""
        with self._checking():
            arguments = describe(self, replicas, originals, mapping, sms, adds=True)
        self._native.replicas(True, self._handle, *arguments)

    @overload
    def lookup(self, table: Tensor, indices: Tensor, *, sms: int | None = ...) -> Tensor: ...

    @overload
    def lookup(
        self,
        table: Tensor,
        indices: Tensor,
        *,
        scales: int,
        column_major_scales: bool = ...,
        sms: int | None = ...,
    ) -> tuple[Tensor, Tensor]: ...

    @uncompiled
    def lookup(
        self,
        table: Tensor,
        indices: Tensor,
        *,
        scales: int | None = None,
        column_major_scales: bool = False,
        sms: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Reads rows of a table of which every rank holds a part: [*indices.shape, hidden].

        The other ranks make no call. So put a `Group.barrier` between filling a table and reading
        it, and another before you change or free it.

        Args:
            table: [rows, hidden] in the storage, this rank's part. Its rows may be spaced out.
            indices: int32 or int64 [tokens, ...]: `rank * rows + row`. Any other is an error.
            scales: each row of `table` ends with this many float32 scales. The result is then a
                pair: the rows without them, and [tokens, all of a token's scales].
            column_major_scales: lays those out as DeepGEMM reads them.
        """
        return look_up(self, table, indices, scales, column_major_scales, sms)

    def __repr__(self) -> str:
        closed = ", closed" * (self._handle is None)
        return f"<tokenyard.Storage of {self.nbytes} bytes on {self._device}{closed}>"


def _pack(buckets: list[Tensor], shards: Sequence[Tensor]) -> bytes:
    """An array of ty_bucket."""
    sources = [shard.data_ptr() for shard in shards] or [0] * len(buckets)
    rows = ((b.data_ptr(), b.nbytes, at) for b, at in zip(buckets, sources, strict=True))
    return array("Q", (field for row in rows for field in row)).tobytes()
