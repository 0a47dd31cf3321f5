"""Print the GPUs as the CUDA driver enumerates them, in JSON.

This starts CUDA, so it is run as a script in a process of its own. It uses only the
standard library, which lets that process start without ``site`` in a few
milliseconds.
"""

import ctypes
import json
import sys
import uuid
from typing import Any

_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_ATTRIBUTE_INTEGRATED = 18


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def check(status: int) -> None:
        if status:
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(status, ctypes.byref(name))
            sys.exit(name.value.decode() if name.value else f"CUDA error {status}")

    def read(function: Any, kind: Any, *args: Any) -> Any:
        result = kind()
        check(function(ctypes.byref(result), *args))
        return result

    def describe(ordinal: int) -> dict[str, Any]:
        device = read(cuda.cuDeviceGet, ctypes.c_int, ordinal)
        name = read(cuda.cuDeviceGetName, ctypes.c_char * 256, 256, device)
        identity = read(cuda.cuDeviceGetUuid_v2, ctypes.c_char * 16, device)
        memory = read(cuda.cuDeviceTotalMem_v2, ctypes.c_size_t, device)
        integrated = read(
            cuda.cuDeviceGetAttribute, ctypes.c_int, _ATTRIBUTE_INTEGRATED, device
        )
        return {
            "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}",
            "name": name.value.decode(errors="replace"),
            "total_memory": memory.value,
            "unified_memory": bool(integrated.value),
        }

    status = cuda.cuInit(0)
    count = 0
    if status not in _NO_GPU:
        check(status)
        count = read(cuda.cuDeviceGetCount, ctypes.c_int).value
    json.dump([describe(ordinal) for ordinal in range(count)], sys.stdout)


if __name__ == "__main__":
    main()
