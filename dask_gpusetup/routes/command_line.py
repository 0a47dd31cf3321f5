"""The preload's flags, and how they get past ``dask worker``'s own parser."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.pieces.ucx_config.piece import UCXConfig
from dask_gpusetup.routes.ucx import configure_command
from dask_gpusetup.settings import flags, sources
from dask_gpusetup.settings.setup import GPUSetup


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


def setup_from_flags(argv: Sequence[str]) -> GPUSetup:
    """The set-up that the settings ask for, with the flags in ``argv`` over them."""
    return GPUSetup._from_layers(sources.all_layers(_parse(argv)))


def check_no_flag_was_lost(argv: Sequence[str]) -> None:
    """In a worker: refuse if ``dask worker`` was given a flag that is not in ``argv``.

    With no ``--preload dask_gpusetup`` on the command line, nothing of ours ran while
    it was parsed. A spawned worker still has the command's ``sys.argv``.
    """
    program = Path(sys.argv[0]).stem if sys.argv else ""
    if sys.argv[1:2] != ["worker"] and program not in ("dask-worker", "dask_worker"):
        return
    ours = _flag_names(_parser())
    for word in sys.argv[1:]:
        if word.partition("=")[0] in ours and word not in argv:
            raise ConfigError(
                f"Dask took {word} for the scheduler's address, and dropped it. "
                "Add --preload dask_gpusetup to the command."
            )


def take_part_in(command: click.Context, argv: list[str]) -> None:
    """Check the settings while Dask's own ``command`` is being parsed."""
    # With no address on the command line, Dask takes our first flag for one.
    address = command.params.get("scheduler")
    if isinstance(address, str) and address.startswith("-"):
        argv = [address, *argv]
        _override(command, scheduler=None, preload_argv=tuple(argv))
    try:
        setup = setup_from_flags(argv)
        if "scheduler" in command.params:
            _spell_out_visible_list(setup)
        # A server listens, and so starts UCX, before its preloads run.
        configure_command(setup.get(UCXConfig), command)
    except (ConfigError, SetupError) as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


def _override(command: click.Context, **values: Any) -> None:
    invoke = command.invoke
    command.invoke = lambda callback, /, *args, **params: invoke(  # type: ignore[method-assign]
        callback, *args, **params | values
    )


def _spell_out_visible_list(setup: GPUSetup) -> None:
    """Rewrite a list whose first entry would crash Dask's GPU monitor.

    The monitor starts before any preload, and takes only an index that exists or a
    whole UUID. HTCondor writes UUID prefixes, and Slurm may write ``NoDevFiles``.
    """
    host = inventory.read_host()
    text = os.environ.get(inventory.VISIBLE, "")
    readable = {name for d in host.devices for name in (str(d.index), d.uuid)}
    if not host.cards or not text or text.split(",")[0] in readable:
        return
    devices = inventory.visible_devices()
    setup.slots()  # If it refuses, it does so now, quoting the list as it was written.
    os.environ[inventory.VISIBLE] = ",".join(device.uuid for device in devices)
