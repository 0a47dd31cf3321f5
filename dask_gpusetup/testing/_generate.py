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


class Headers(NamedTuple):
    cuda: Path
    typedefs: Path
    nvml: Path


def nvml_functions(headers: Headers) -> set[str]:
    """Return the symbols that ``nvml.h`` declares."""
    return set(re.findall(r"DECLDIR\s+(nvml\w+)\s*\(", _read(headers.nvml)))


def nvml_source(headers: Headers) -> str:
    return _fallbacks(nvml_functions(headers))


def cuda_source(headers: Headers) -> str:
    """Return the fallbacks, and the tables that ``cuda_tables.h`` declares."""
    entry_points = _entry_points(_read(headers.typedefs))
    errors = re.findall(
        r"\b(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", _read(headers.cuda)
    )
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
            "const struct error_name error_names[] = {",
            *(f'{{"{name}", {code}}},' for name, code in errors),
            "{0}};\n",
        ]
    )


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


def _fallbacks(symbols: Iterable[str]) -> str:
    return "int not_simulated(const char *function);\n" + "".join(
        f"__attribute__((weak)) int {symbol}(void) "
        "{ return not_simulated(__func__); }\n"
        for symbol in sorted(symbols)
    )
