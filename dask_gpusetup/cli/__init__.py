"""The ``dask gpusetup`` command."""

import importlib
import sys
from os import environ

import click

# Every `dask` command loads this module, so subcommands are imported on use.
_COMMANDS = ("demo", "devices", "doctor", "plan", "simulate", "status", "worker")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if "://" in cmd_name:
            raise click.UsageError(
                f"{cmd_name} is an address, not a command. Put `worker` before it. "
                'For dask-jobqueue, write worker_command="dask gpusetup worker".'
            )
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="dask-gpusetup", prog_name="dask-gpusetup")
def gpusetup() -> None:
    """Set up and inspect GPU workers."""


def _prepare_dask_command() -> None:
    """Prepare a ``dask`` command that uses this package, but not by ``--preload``.

    Dask's GPU monitor can crash a nanny or a worker before its preloads are imported.
    ``dask`` loads this module first, to list its subcommands: there is no earlier hook.
    """
    name, *words = sys.argv[1:] or [""]
    if "dask.cli" not in sys.modules or name not in ("worker", "scheduler", "spec"):
        return
    line = " ".join(words).replace("=", " ")
    config = sys.modules["dask"].config
    servers = ("worker", "nanny", "scheduler")
    preloads = [config.get(f"distributed.{server}.preload", "") for server in servers]
    # The schedulers of Gateway and YARN get no preload, only GPUSETUP_SETTINGS.
    is_ours = "dask_gpusetup" in f"{line} {preloads}" or "GPUSETUP_SETTINGS" in environ
    if is_ours and "--preload dask_gpusetup" not in line:
        from dask_gpusetup.routes.command_line import prepare_command_without_preload

        # Another preload might bring settings of its own, which cannot be known here.
        is_alone = line.count("--preload") == 1 and not any(preloads)
        prepare_command_without_preload(
            is_worker=name == "worker",
            has_all_settings=is_alone and "--preload-nanny dask_gpusetup" in line,
        )


_prepare_dask_command()
