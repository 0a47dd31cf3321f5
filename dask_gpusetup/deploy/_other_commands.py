"""Turn ``dask cuda worker`` or ``dask gpusetup worker`` into ``dask worker``."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import PurePosixPath
from typing import NamedTuple

import click
from distributed.cli.dask_worker import main as stock_worker

from dask_gpusetup.deploy._job_shape import checked_setup
from dask_gpusetup.deploy._worker_flags import respelled
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.launch.host_options import take_setup
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import flags
from dask_gpusetup.settings.dropped import refuse_dropped

_SCRIPTS = ("dask-cuda-worker", "dask_cuda.cli.dask_cuda_worker")
_START_METHOD = "DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD"


class Converted(NamedTuple):
    #: The words up to and including ``worker``.
    command: list[str]
    flags: list[str]
    #: The given set-up, with the command's own settings over it.
    setup: GPUSetup
    #: Variables that take the place of flags.
    env: dict[str, str]


def split(words: Sequence[str]) -> tuple[list[str], list[str], bool] | None:
    """Return the ``dask worker`` command, its flags, and whether it was that already.

    Return ``None`` if ``words`` start no worker.
    """
    words = respelled(words, "worker")
    for at, word in enumerate(words):
        name, after = PurePosixPath(word).name, words[at + 1 :]
        if name == "dask" and after[:1] == ["worker"]:
            return words[: at + 2], after[1:], True
        if name == "dask" and after[:2] in (["cuda", "worker"], ["gpusetup", "worker"]):
            return [*words[: at + 1], "worker"], after[2:], False
        if name in _SCRIPTS:
            return (
                [*words[:at], word.removesuffix(name) + "dask", "worker"],
                after,
                False,
            )
    return None


def convert(setup: GPUSetup, words: Sequence[str]) -> Converted:
    """``words`` as a stock command. Flags that Dask does not know join the set-up."""
    if (found := split(words)) is None:
        raise not_a_worker(words)
    command, own, was_stock = found
    if was_stock:
        return Converted(command, own, setup, {})
    parser = click.Command(
        "worker",
        params=[
            *flags.click_options(),
            click.Option(["--memory-limit"], default="auto"),
            click.Option(["--multiprocessing-method"]),
        ],
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
        add_help_option=False,
    )
    try:
        parsed = parser.make_context(None, own)
    except click.UsageError as error:
        raise ConfigError(f"In the worker command: {error.format_message()}") from None
    given = {name: value for name, value in parsed.params.items() if value is not None}
    rest = parsed.args
    _check_flags(rest, parser)
    if flags.PROFILE in given:
        raise ConfigError(
            "The worker command has --gpu-profile, which would replace the set-up. "
            f"Drop it, and pass GPUSetup.from_profile({given[flags.PROFILE]!r})."
        )
    # To these commands "auto" is an equal share. So is our default, but not Dask's.
    if (limit := given.pop("memory_limit")) != "auto":
        rest += ["--memory-limit", limit]
    method = given.pop("multiprocessing_method", None)
    env = {_START_METHOD: method} if method else {}
    return Converted(command, rest, take_setup(checked_setup(setup), given), env)


def _check_flags(words: Sequence[str], parser: click.Command) -> None:
    """Refuse a flag that ``dask worker`` would, unless a preload may take it."""
    parameters = (*parser.params, *stock_worker.params)
    known = {name for p in parameters for name in (*p.opts, *p.secondary_opts)}
    given = [word.partition("=")[0] for word in words if word.startswith("--")]
    for flag in given:
        refuse_dropped(flag)
        if flag not in known and "--preload" not in given:
            close = get_close_matches(flag, known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise ConfigError(f"The worker command has an unknown flag {flag!r}. {fix}")


def not_a_worker(command: object) -> ConfigError:
    return ConfigError(
        f"The worker command {command!r} is not Dask's own, so it may not take Dask's "
        "flags. Give it as a list of words that has 'dask', 'worker' in it."
    )
