"""What a stock ``dask worker`` command needs to start workers with a set-up."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import PurePosixPath

from dask_gpusetup.deploy._job_shape import JobShape, count, gpu_worker_sizes
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.command_line import PRELOAD

MODULE = "distributed.cli.dask_worker"
#: What to run in place of ``python -m MODULE``. Only the ``dask`` command loads this
#: package early enough to keep Dask's GPU monitor from crashing a nanny.
COMMAND = "dask worker"
# Prefer the nanny's preload: it is early enough for UCX. --preload would also replace
# the configured preloads, and cannot go with a second preload that takes flags.
_WITH_NANNY = f"--preload-nanny={PRELOAD}"
_WITHOUT_NANNY = f"--worker-class={PRELOAD}.make_worker"
_WITH_OWN_CLASS = f"--preload={PRELOAD}"
_SETUP_FLAGS = (_WITH_NANNY, _WITHOUT_NANNY, _WITH_OWN_CLASS)


def value_of(flag: str, words: Iterable[object]) -> str | None:
    """The flag's last value, ``""`` if it has none, or ``None`` if it is absent."""
    pattern = rf"(?<!\S){flag}(?:[=\s]+([^\s-]\S*)|=-\S*|(?!\S))"
    found = re.findall(pattern, " ".join(map(str, words)))
    return found[-1] if found else None


def once_each(words: Iterable[str]) -> dict[str, list[str]]:
    """The words of each option by its name, such as ``nthreads``. The last one counts.

    A preload may be one of several, so its value is part of its name.
    """
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    found = {}
    for group in groups:
        name = "=".join(group).removeprefix("--").removeprefix("no-")
        found[name if name.startswith("preload") else name.partition("=")[0]] = group
    return found


def with_setup(
    own: Sequence[str],
    shape: JobShape,
    threads_per_worker: int | None,
    memory: float | None = None,
) -> list[str]:
    """``own`` flags, then ours. One that the user has given is not given again.

    ``memory`` is for all of the command's workers together: bytes, or ``1.0`` for all
    that they find.
    """
    workers = worker_count(own, shape)
    share = memory and (round(1 / workers, 4) if memory == 1.0 else memory // workers)
    sizing = {
        "--nworkers": workers if workers > 1 else None,
        "--nthreads": threads(shape, threads_per_worker),
        "--memory-limit": share,
    }
    added = [f"{f}={n}" for f, n in sizing.items() if n and value_of(f, own) is None]
    return [*own, setup_flag(own, workers), *added]


def worker_count(own: Sequence[str], shape: JobShape) -> int:
    given = value_of("--nworkers", own)
    if given and given.isdecimal():
        return shape.checked_workers(max(int(given), 1))
    return shape.workers


def threads(shape: JobShape, threads_per_worker: int | None) -> int | None:
    """A worker's threads, or ``None`` to leave a CPU worker's to the manager."""
    if threads_per_worker is not None:
        return count("threads_per_worker", threads_per_worker, least=1)
    return gpu_worker_sizes(shape.workers)["nthreads"] if shape.gpus else None


def setup_flag(own: Sequence[str], workers: int) -> str:
    """The flag that makes a command with the ``own`` flags apply the set-up."""
    if value_of("--no-nanny", own) is None:
        return _WITH_NANNY
    if workers > 1:
        raise ConfigError(
            f"One command cannot start {workers} workers without nannies. "
            "Keep the nannies, or ask for one GPU with one worker on it."
        )
    return (
        _WITHOUT_NANNY if value_of("--worker-class", own) is None else _WITH_OWN_CLASS
    )


def without_setup(words: Sequence[str]) -> list[str]:
    """Remove what `with_setup` added: the last `setup_flag`, and the sizes after it.

    Call this only for a command that has a set-up: a user may write the same flags.
    """
    ours = [at for at, word in enumerate(words) if word in _SETUP_FLAGS]
    if not ours:
        return list(words)
    return [*words[: ours[-1]], *dropwhile(_is_sizing, words[ours[-1] + 1 :])]


def _is_sizing(word: object) -> bool:
    return bool(re.fullmatch(r"--(nworkers|nthreads|memory-limit)=[\d.]+", str(word)))


def respelled(command: Sequence[str], role: str) -> list[str]:
    """Write ``dask ROLE`` for its module, or for the script ``dask-ROLE``.

    distributed 2026.6 dropped those scripts.
    """
    words = [str(word) for word in command]
    for at, word in enumerate(words):
        if PurePosixPath(word).name == "dask":
            break
        if word == f"distributed.cli.dask_{role}":
            word = f"dask-{role}"
        if PurePosixPath(word).name == f"dask-{role}":
            words[at : at + 1] = word.removesuffix(f"-{role}"), role
            break
    return words
