"""The C that is derived from NVIDIA's headers rather than written.

Every function that a header declares gets a weak body that answers "not
supported". Libraries that link against the whole API therefore load, and the
written functions take the place of these at link time.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# The runtime's functions that run a kernel, or ask about one or its variables.
_NEEDS_KERNEL = re.compile(
    "cuda(Launch(Cooperative)?Kernel|Func|Kernel|Library|Occupancy|Get(Func|Kernel)|.*Symbol)"
)
# What NVIDIA's compiler turns ``kernel<<<...>>>()`` into.
_LAUNCH_STEPS = (
    "__cudaPushCallConfiguration",
    "__cudaPopCallConfiguration",
    "__cudaGetKernel",
    "__cudaLaunchKernel",
    "__cudaLaunchKernel_ptsz",
)


class Headers(NamedTuple):
    cuda: Path
    typedefs: Path
    runtime: Path
    runtime_types: Path
    nvml: Path


def cuda_version(headers: Headers) -> int:
    """Return the version as CUDA writes it: 13010 is 13.1."""
    return int(re.findall(r"#define CUDA_VERSION\s+(\d+)", _read(headers.cuda))[0])


def nvml_functions(headers: Headers) -> set[str]:
    """Return the symbols that ``nvml.h`` declares."""
    return set(re.findall(r"DECLDIR\s+(nvml\w+)\s*\(", _read(headers.nvml)))


def nvml_source(headers: Headers) -> str:
    return _fallbacks(nvml_functions(headers))


def cuda_source(headers: Headers) -> str:
    """Return the fallbacks, and the tables that ``cuda_tables.h`` declares."""
    entry_points = _entry_points(_read(headers.typedefs))
    return "\n".join(
        [
            '#include "cuda_tables.h"',
            _fallbacks(symbol for _, _, symbol in entry_points),
            "const struct entry_point entry_points[] = {",
            *(
                f'{{"{name}", {since}, {symbol}}},'
                for name, since, symbol in entry_points
            ),
            "{0}};",
            _error_names(headers.cuda, r"CUDA_SUCCESS|CUDA_ERROR_\w+"),
        ]
    )


def runtime_source(headers: Headers) -> str:
    """Return the fallbacks of the runtime, and the names of its errors."""
    header = _read(headers.runtime)
    symbols = set(re.findall(r"CUDARTAPI\s+(cuda\w+)\s*\(", header))
    # CUDA 12 renames some functions, and both have variants for per-thread streams.
    symbols |= set(re.findall(r"#define\s+cuda\w+\s+(cuda\w+)", header))
    for suffix, name in re.findall(r"__CUDART_API_(PT..)\((cuda\w+)\)", header):
        symbols |= {name, f"{name}_{suffix.lower()}"}
    kernels = set(filter(_NEEDS_KERNEL.match, symbols))
    return "\n".join(
        [
            '#include "cuda_tables.h"',
            _fallbacks(symbols - kernels),
            _fallbacks([*kernels, *_LAUNCH_STEPS], "needs_kernel"),
            _error_names(headers.runtime_types, r"cudaSuccess|cudaError\w+"),
        ]
    )


def _error_names(header: Path, pattern: str) -> str:
    errors = re.findall(rf"\b({pattern})\s*=\s*(\d+)", _read(header))
    rows = "".join(f'{{"{name}", {code}}},\n' for name, code in errors)
    return f"const struct error_name error_names[] = {{\n{rows}{{0}}}};\n"


def _read(header: Path) -> str:
    return header.read_text(encoding="utf-8", errors="replace")


def _entry_points(typedefs: str) -> list[tuple[str, int, str]]:
    """List each function's name, the CUDA version that brought it, and its symbol.

    The n-th version of a function is the symbol ``name_vn``. Variants for
    per-thread streams are left out: all streams act alike here.
    """
    versions = defaultdict(set)
    for name, since in re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)\)", typedefs):
        versions[name].add(int(since))
    return [
        (name, since, name if number == 1 else f"{name}_v{number}")
        for name in sorted(versions)
        for number, since in enumerate(sorted(versions[name]), start=1)
    ]


def _fallbacks(symbols: Iterable[str], body: str = "not_simulated") -> str:
    return f"int {body}(const char *function);\n" + "".join(
        f"__attribute__((weak)) int {symbol}(void) {{ return {body}(__func__); }}\n"
        for symbol in sorted(symbols)
    )
