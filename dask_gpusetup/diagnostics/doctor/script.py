"""Find the line of a user's script that starts CUDA too early.

CUDA reads ``CUDA_VISIBLE_DEVICES`` once, and a nanny's worker imports the script before
it gets its GPU. So the script really runs: first as such a worker imports it, and if
that starts neither CUDA nor Dask, again as ``__main__``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dask_gpusetup.diagnostics.doctor.child import started
from dask_gpusetup.diagnostics.finding import Finding
from dask_gpusetup.hardware import inventory

_TOPIC = "script"


def check_script(argv: Sequence[str], timeout: float) -> Finding:
    script = argv[0]
    if not inventory.inherited(inventory.read_host()).devices:
        message = f"{script} was not run: without a GPU, nothing can start CUDA"
        return Finding("warning", _TOPIC, message, "Run this where a GPU is visible")

    # A nanny's worker imports the script under this name, before it gets its GPU.
    result = _run("__mp_main__", argv, timeout)
    if "stack" in result:
        return Finding(
            "fault",
            _TOPIC,
            f"{_culprit(result['stack'])}. Every worker that the script starts runs "
            "that line before it can choose its GPU",
            "Move it into the tasks that need it, or name the module in --pre-import "
            "or PreImport()",
        )
    if result.get("end") == "finished":
        result = _run("__main__", argv, timeout)
    if "stack" in result:
        return Finding(
            "warning",
            _TOPIC,
            f"{_culprit(result['stack'])}. Workers that a nanny spawns skip that line, "
            "but one in the script's own process (dask-mpi, SLURMRunner) or forked "
            "from it cannot choose its GPU",
            "Move it below the line that starts the cluster",
        )
    if "error" in result:
        return Finding(
            "warning",
            _TOPIC,
            f"{script} was not checked to its end: {result['error']}",
            "Give its arguments after `--`, or raise --timeout",
        )
    where = "" if result["end"] == "finished" else f" before it calls {result['end']}"
    return Finding("ok", _TOPIC, f"{script} does not start CUDA{where}")


def _run(name: str, argv: Sequence[str], timeout: float) -> dict[str, Any]:
    with started("script_program.py", [name, *argv], timeout) as child:
        return child.result()


def _culprit(stack: list[list[Any]]) -> str:
    if not stack:
        return "CUDA starts with Python itself, from a sitecustomize or .pth file"
    first, *rest = (f"{file}:{line} `{text}`" for file, line, text in stack)
    return f"{first} starts CUDA" + (f", through {rest[-1]}" if rest else "")
