"""Building arrays over device bytes. This module is sent to peers as source text.

A layout is a shape, strides, a dtype, and the offset of the first element in bytes.
"""

import sys
from typing import Any


def cupy_over(layout: Any, frame: Any) -> Any:
    shape, strides, dtype, first = layout[:4]
    return type(frame)(shape, dtype, memptr=frame.data + first, strides=strides)


def numba_over(layout: Any, frame: Any, stream: Any = 0) -> Any:
    shape, strides, dtype, first = layout[:4]
    memory = frame.gpu_data.view(first) if first else frame.gpu_data
    return type(frame)(shape, strides, dtype, stream=stream, gpu_data=memory)


def tensor_over(description: Any, frames: list[Any]) -> Any:
    """Return a tensor, with its gradient if there is a second frame."""
    torch = sys.modules["torch"]
    layouts, requires_grad, is_parameter, attributes = description
    views = []
    for (shape, strides, dtype), frame in zip(layouts, frames, strict=True):
        view = torch.empty(0, dtype=dtype, device=frame.device)
        start = frame.storage_offset() // view.element_size()
        views.append(view.set_(frame.untyped_storage(), start, shape, strides))
    value = torch.nn.Parameter(views[0], False) if is_parameter else views[0]
    value.requires_grad_(requires_grad)
    if views[1:]:
        value.grad = views[1]
    vars(value).update(attributes)
    return value
