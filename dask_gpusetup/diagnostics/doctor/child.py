"""Run one of the doctor's programs in a process that may crash or hang."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# A process that is stuck in the driver does not die even of SIGKILL.
_DYING_SECONDS = 2


class Child:
    """The program gets a file's path as its first argument, and writes JSON there."""

    def __init__(
        self, process: subprocess.Popen[bytes], directory: Path, timeout: float
    ) -> None:
        self._process = process
        self._directory = directory
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def result(self) -> dict[str, Any]:
        """What the program wrote, or else why it did not, as ``error``."""
        try:
            status = self._process.wait(max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return {"error": f"it took more than {self._timeout:g} s", "slow": True}
        with suppress(OSError, ValueError):
            return dict(json.loads((self._directory / "result").read_bytes()))
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        log = (self._directory / "log").read_text(errors="replace").strip()
        last_line = [line[:300] for line in log.splitlines()[-1:]]
        return {"error": ": ".join([f"its process ended with {how}", *last_line])}


@contextmanager
def started(
    program: str,
    arguments: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    given: bytes = b"",
) -> Iterator[Child]:
    """Start a file of this directory, with ``given`` as its input, for a block."""
    with tempfile.TemporaryDirectory(prefix="gpusetup-doctor-") as name:
        directory, path = Path(name), Path(__file__).with_name(program)
        (directory / "input").write_bytes(given)
        with (
            (directory / "input").open("rb") as source,
            (directory / "log").open("wb") as log,
        ):
            process = subprocess.Popen(
                [sys.executable, "-P", path, directory / "result", *arguments],
                env={**os.environ, **(env or {})},
                stdin=source,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield Child(process, directory, timeout)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_SECONDS)
