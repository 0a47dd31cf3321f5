"""The preload's flags, and how they get past ``dask worker``'s own parser."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click
import dask

from dask_gpusetup.compat.monitor import guard_gpu_monitor, monitor_would_fail
from dask_gpusetup.compat.patch import patched
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.model.piece import BasePiece, attribute_errors_to
from dask_gpusetup.model.slot_request import list_slots, request_among
from dask_gpusetup.pieces.ucx_config import comms
from dask_gpusetup.settings import flags, sources
from dask_gpusetup.settings.dropped import refuse_dropped

PRELOAD = "dask_gpusetup"


def _parser() -> click.Command:
    # `dask cuda worker` passes this to every preload.
    from_dask_cuda = click.Option(
        ["--create-cuda-context/--no-create-cuda-context"], hidden=True
    )
    return click.Command(
        "--preload dask_gpusetup",
        params=[*flags.click_options(), from_dask_cuda],
        add_help_option=False,
    )


def _flag_names(command: click.Command) -> set[str]:
    return {name for p in command.params for name in (*p.opts, *p.secondary_opts)}


def _parse(argv: Sequence[str]) -> Mapping[str, Any]:
    try:
        return _parser().make_context(None, list(argv)).params
    except click.UsageError as error:
        if isinstance(error, click.NoSuchOption):
            refuse_dropped(error.option_name)
        outer = click.get_current_context(silent=True)
        if outer and isinstance(error, click.NoSuchOption):
            # Dask hands us every flag that it does not know, its own misspelt ones too.
            known = _flag_names(_parser()) | _flag_names(outer.command)
            close = get_close_matches(error.option_name, known, n=1)
            error = click.NoSuchOption(error.option_name, possibilities=close)
        message = f"Bad flags for dask_gpusetup: {error.format_message()}"
        if type(error) is click.UsageError:
            message += ". Put the scheduler's address before any flag."
        raise ConfigError(message) from None


def pieces_from_flags(argv: Sequence[str]) -> list[BasePiece]:
    """The pieces that the settings ask for, with the flags in ``argv`` over them."""
    return list(sources.pieces_from(sources.all_layers(_parse(argv))))


def pieces_for_worker(argv: Sequence[str]) -> list[BasePiece]:
    """Like `pieces_from_flags`, but raise if Dask has dropped one of our flags.

    That happens with no ``--preload dask_gpusetup`` on the command line, since nothing
    of ours then runs while it is parsed. A spawned worker still has its ``sys.argv``.
    """
    ours = _flag_names(_parser())
    for word in sys.argv[1:] if _is_dask_worker_command() else ():
        if word.partition("=")[0] in ours and word not in argv:
            raise ConfigError(
                f"Dask took {word} for the scheduler's address, and dropped it. "
                "Add --preload dask_gpusetup to the command."
            )
    return pieces_from_flags(argv)


def _is_dask_worker_command() -> bool:
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "dask" or program.match("dask/__main__.py"):
        return sys.argv[1:2] == ["worker"]
    return program.name == "dask-worker" or program.match("cli/dask_worker.py")


def prepare_command(command: click.Context, argv: list[str]) -> None:
    """While Dask parses ``command``: check the settings, and prepare NVML and UCX.

    Both are first used as a server is built, which is before its preloads run.
    """
    # With no address on the command line, Dask takes our first flag for one.
    address = command.params.get("scheduler")
    if isinstance(address, str) and address.startswith("-"):
        argv = [address, *argv]
        corrected = {"scheduler": None, "preload_argv": tuple(argv)}
        # Not `command.params`: click is about to write the old value of the second.
        command.with_resource(
            patched(command, "invoke", lambda run, *a, **k: run(*a, **k | corrected))
        )
    params = command.params
    is_worker = any(option.name == "scheduler" for option in command.command.params)
    with _exiting_on_error():
        pieces = pieces_from_flags(argv)
        _check_host(pieces if is_worker else None)
        if is_worker:
            route = f"{params.get('worker_class')} {params.get('preload_nanny')}"
            comms.prepare_worker_command(pieces, is_early_route=PRELOAD in route)
        else:
            in_host = (params.get("host") or "").rpartition("://")[0]
            usual = dask.config.get("distributed.comm.default-scheme")
            # A scheduler may listen with several protocols at once.
            protocols = (in_host or params.get("protocol") or usual).split(",")
            comms.prepare_scheduler(pieces, [p.removesuffix("://") for p in protocols])


def prepare_command_without_preload(*, is_worker: bool, has_all_settings: bool) -> None:
    """Keep Dask's GPU monitor from crashing, in a command without our ``--preload``.

    With ``has_all_settings``, no other preload can add any, so they are checked too.
    """
    with _exiting_on_error():
        if has_all_settings or monitor_would_fail():
            _check_host(pieces_from_flags([]) if is_worker else None)


def _check_host(worker_pieces: Sequence[BasePiece] | None) -> None:
    would_fail, request = monitor_would_fail(), request_among(worker_pieces or ())
    # Raise now, before `guard_gpu_monitor` rewrites the CUDA_VISIBLE_DEVICES that the
    # error quotes. Too few GPUs for gpus_per_worker is then also only one error.
    if request and (would_fail or request.gpus_per_worker > 1):
        with attribute_errors_to(request):
            list_slots(request)
    if would_fail:
        guard_gpu_monitor()


@contextmanager
def _exiting_on_error() -> Iterator[None]:
    try:
        yield
    except (ConfigError, SetupError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
