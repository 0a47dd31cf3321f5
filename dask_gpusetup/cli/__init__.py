"""The ``dask gpusetup`` command."""

import importlib

import click

# Every `dask` command loads this module, so subcommands are imported on use.
_COMMANDS = ("demo", "devices", "doctor", "plan", "simulate", "status", "worker")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup)
def gpusetup() -> None:
    """Set up and inspect GPU workers."""
