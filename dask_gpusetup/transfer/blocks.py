"""A value's device frames as host bytes, and the calls that rebuild its arrays."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from dask.utils import typename
from distributed.protocol import pickle as dask_pickle
from distributed.utils import ensure_memoryview, nbytes

from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.spill import copy_engine, fences
from dask_gpusetup.spill.array_interface import (
    Span,
    has_gaps_only,
    hull,
    is_device_frame,
    overlapping,
)
from dask_gpusetup.spill.device_type import DeviceType, HostCopy, HostFrame
from dask_gpusetup.spill.fences import Fence
from dask_gpusetup.spill.host_buffers import HostBuffers
from dask_gpusetup.spill.libraries.torch import TorchTensor
from dask_gpusetup.spill.registry import frame_type
from dask_gpusetup.spill.strided_array import StridedArray
from dask_gpusetup.spill.undecoded import out_of_band
from dask_gpusetup.transfer import decoder
from dask_gpusetup.transfer.delivery import Call

#: In a `HostFrame`, this buffer means that the bytes are still on the device.
_DEVICE = memoryview(b"")


class Blocks:
    """Host copies of a value's device buffers. Overlapping ones share a *block*."""

    def __init__(
        self,
        leaves: list[HostCopy],
        written: Mapping[Span, Fence],
        buffers: HostBuffers,
        shared: bool,
    ) -> None:
        """With ``shared``, device bytes go where other processes can read them."""
        self._buffers, self._shared = buffers, shared
        #: By ``id`` of a block's buffer object: that object, its library and its GPU.
        self._homes: dict[int, tuple[Any, str, int]] = {}
        self._positions = {id(f): leaf.position for leaf in leaves for f in leaf.frames}
        #: By the identity of each frame: the arguments of `decoder.Block.part`.
        self._places: dict[int, tuple[str | None, Call, int, int]] = {}
        #: The bytes of the frames that overlap no other.
        self._alone: dict[int, memoryview] = {}
        by_buffer: defaultdict[int, dict[int, HostFrame]] = defaultdict(dict)
        is_new = False
        for frame in (frame for leaf in leaves for frame in leaf.frames):
            if type(frame) is HostFrame:
                by_buffer[id(frame.buffer)][id(frame)] = frame
            elif is_device_frame(frame):
                owner = frame_type(frame)
                on_device = HostFrame(owner, _DEVICE, *owner.locate(frame))
                by_buffer[id(_DEVICE)][id(frame)] = on_device
                is_new |= (
                    on_device.nbytes > 0 and owner.allocation(frame) not in written
                )
        if is_new:  # serializing allocated memory, and may have queued kernels
            fences.upcoming().wait()
        for frames in by_buffer.values():
            spans = {key: (f.start, f.nbytes) for key, f in frames.items()}
            groups = [[key] for key in frames if not frames[key].nbytes]
            groups += overlapping((k for k in frames if spans[k][1]), spans.__getitem__)
            for group in groups:
                self._add({key: frames[key] for key in group})

    def _add(self, group: dict[int, HostFrame]) -> None:
        start, stop = hull([(frame.start, frame.nbytes) for frame in group.values()])
        key, first = next(iter(group.items()))
        if first.buffer is not _DEVICE:
            data = first.buffer[start:stop]
        elif stop > start:
            copy = copy_engine.to_host(start, stop - start, self._buffers, self._shared)
            data = copy.view
        else:
            data = memoryview(bytearray())
        if len(group) == 1:
            self._alone[key] = data
        widest = (f.owner.module for f in group.values() if f.nbytes == len(data))
        is_rmm, module = "rmm" in widest, first.owner.module
        # RMM's buffers have no views, so the parts of a block are copied one by one.
        home = "rmm" if is_rmm else None if module == "rmm" else module
        block = self._block(data, home, self._positions[key])
        for key, frame in group.items():
            offset = frame.start - start
            self._places[key] = frame.owner.module, block, offset, offset + frame.nbytes

    def _block(self, data: Any, module: str | None, position: int) -> Call:
        buffer = out_of_band(data)
        if module and len(data):
            exporter = buffer.raw().obj
            self._homes[id(exporter)] = exporter, module, position
        return travelling_call(decoder.Block, buffer, module == "rmm")

    def among(self, frames: list[Any]) -> list[tuple[int, str, int, int]]:
        """Return the fields of a `DeviceFrame` for each block in a pickle's frames."""
        views = enumerate(memoryview(frame) for frame in frames)
        homes = ((n, self._homes.get(id(v.obj)), v.nbytes) for n, v in views)
        return [(n, home[1], home[2], size) for n, home, size in homes if home]

    def size(self, leaf: HostCopy) -> int:
        """The bytes of all its frames."""
        places = ((frame, self._places.get(id(frame))) for frame in leaf.frames)
        return sum(at[3] - at[2] if at else nbytes(frame) for frame, at in places)

    def call(self, leaf: HostCopy, host_form: Any) -> Call:
        """Return the call that rebuilds ``leaf``, on the GPU of the same number."""
        function, *args = self._recipe(leaf, host_form)
        if leaf.position:
            return travelling_call(
                decoder.at_position, leaf.position, FunctionSource(function), *args
            )
        return travelling_call(function, *args)

    def _recipe(self, leaf: HostCopy, host_form: Any) -> tuple[Any, ...]:
        """Return a function of `decoder`, and its arguments."""
        if isinstance(leaf.type, StridedArray):
            return self._array(leaf.type, leaf.description[:4], id(leaf.frames[0]))
        frames = [
            self._places.get(id(f)) or out_of_band(ensure_memoryview(f))
            for f in leaf.frames
        ]
        if isinstance(leaf.type, TorchTensor):
            return decoder.tensor, (*leaf.description[:-1], {}), frames
        # Pickle the header and the host form separately: a receiver may lack the
        # library for one of them.
        cls, header, *_ = leaf.description
        header = None if header is None else dask_pickle.dumps(header)
        if host_form is not None:
            host_form = out_of_band(dask_pickle.dumps(host_form))
        return decoder.other, typename(cls), header, frames, host_form

    def _array(self, kind: DeviceType, layout: Any, key: int) -> tuple[Any, ...]:
        shape, strides, dtype, first = layout
        if key not in self._alone or not has_gaps_only(shape, strides, dtype.itemsize):
            return decoder.array, layout, *self._places[key]
        # Leave out the gaps: this may be one column of a large matrix.
        data, raw = self._alone[key], f"V{dtype.itemsize}"
        items = sys.modules["numpy"].ndarray(shape, raw, data, first, strides).copy()
        flat = items.reshape(-1).view("u1")
        block = self._block(flat, kind.module, self._positions[key])
        layout = shape, items.strides, dtype, 0
        return decoder.array, layout, kind.module, block, 0, items.nbytes


def travelling_call(function: Callable[..., Any], *args: Any) -> Call:
    """Return a call of ``function`` that a receiver can make without this package."""
    return Call(FunctionSource(function), *args)
