"""Letting Dask's P2P rechunk carry CuPy's arrays, whose shards it cannot measure.

Each chunk is downloaded whole before it is cut, and each new chunk is uploaded whole.
In between the shards are NumPy's, so any worker can take them.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_gpusetup.compat import private_imports
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.transfer import decoder

with private_imports():
    from distributed.shuffle import _rechunk

#: A key in the metadata of a shard's dtype: the index of its GPU on its worker. A shard
#: has no other place for a note that a stock worker would both keep and ignore.
_POSITION = "gpusetup-cupy-position"


@contextmanager
def rechunking_cupy() -> Iterator[None]:
    """Within a block, a P2P rechunk of CuPy's arrays gives CuPy's arrays."""
    run = _rechunk.ArrayRechunkRun
    with (
        patched(run, "_shard_partition", _cut, expects="data partition_id"),
        patched(_rechunk, "convert_chunk", _join, expects="shards"),
    ):
        yield


def _cut(stock: Any, run: Any, data: Any, partition_id: Any) -> Any:
    if type(data) is getattr(sys.modules.get("cupy"), "ndarray", None):
        ordinal = data.device.id
        note = {_POSITION: ordinal if ordinal in driver.own_ordinals()[1:] else 0}
        dtype = sys.modules["numpy"].dtype(data.dtype, metadata=note)
        data = data.get(order="A").view(dtype)
    return stock(run, data, partition_id)


def _join(stock: Any, shards: list[list[tuple[Any, Any]]]) -> Any:
    chunk = stock(shards)
    notes = (getattr(shard.dtype, "metadata", None) for b in shards for _, shard in b)
    positions = [note[_POSITION] for note in notes if note and _POSITION in note]
    if not positions:
        return chunk
    # ``dtype.str`` drops the metadata, but would also drop a structure's fields.
    dtype = chunk.dtype if chunk.dtype.kind == "V" else chunk.dtype.str
    layout = chunk.shape, chunk.strides, dtype, 0
    block = decoder.Block(chunk.reshape(-1).view("u1"))
    arguments = layout, "cupy", block, 0, chunk.nbytes
    return decoder.at_position(min(positions), decoder.array, *arguments)
