"""Whether JAX and TensorFlow have started on the GPUs.

Each public function that tells this would start them, and they would then take most of
the memory. The functions here raise if the library is not imported.
"""

from __future__ import annotations

import sys
from typing import Any


def jax_backend() -> Any:
    """Return JAX's CUDA back end, or None before it has started."""
    return sys.modules["jax._src.xla_bridge"]._backends.get("cuda")


def jax_device(ordinal: int) -> Any:
    """Return JAX's device for a GPU, or None if it has not started there."""
    backend = jax_backend()
    devices = [] if backend is None else backend.local_devices()
    return next((d for d in devices if d.local_hardware_id == ordinal), None)


def tensorflow_context() -> Any:
    return sys.modules["tensorflow.python.eager.context"].context()


def tensorflow_has_started() -> bool:
    context = tensorflow_context()
    is_running = context._context_handle is not None
    return is_running and bool(context.get_visible_devices("GPU"))
