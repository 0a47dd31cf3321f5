"""Detecting a missing or full GPU. This is sent with each value as source text."""

import asyncio
import ctypes
import re
import sys
import traceback

_LIBRARIES = "cuda cudf cupy cupy_backends cupyx jax jaxlib numba rmm torch"


def has_gpu() -> bool:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


async def has_gpu_off_the_loop() -> bool:
    """For a server's ``run``: starting CUDA can take seconds."""
    return await asyncio.to_thread(has_gpu)


def refuse_without_gpu(name: str) -> None:
    raise TypeError(
        f"A {name} cannot be rebuilt in this process, which has no GPU. Convert it "
        "in the task that makes it, or use it only where there is a GPU."
    )


def is_for_want_of_gpu(error: Exception) -> bool:
    """Whether there is no GPU, and this module or a GPU library raised ``error``."""
    return _is_from_gpu_code(error) and not has_gpu()


def is_for_want_of_room(error: Exception) -> bool:
    """Whether a GPU library raised ``error`` since an allocation failed."""
    says_so = re.search("out.of.memory", str(error), re.IGNORECASE)
    return bool(says_so) and _is_from_gpu_code(error)


def _is_from_gpu_code(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    source = getattr(error, "name", None) if isinstance(error, ImportError) else None
    package = str(source or frame.f_globals.get("__name__")).partition(".")[0]
    # By name, since the caller may be another copy of this module.
    is_refusal = frame.f_code.co_name == refuse_without_gpu.__name__
    return is_refusal or package in _LIBRARIES.split()
