"""Write the reference pages that follow from the code: the pieces, and the commands."""

import inspect
import re
from dataclasses import MISSING
from pathlib import Path

import click
import yaml
from distributed.cli import dask_worker

from dask_gpusetup.cli import gpusetup
from dask_gpusetup.settings.flags import FLAGS
from dask_gpusetup.settings.sections import BUILT_IN, keys_of

PIECES = """\
<!-- Written by write_reference.py, from the docstrings. -->

# Each piece's settings

Each section goes under `gpusetup:`, in any [spelling](settings.md). With underscores,
its keys are the piece's arguments, and its flags are `local_cluster`'s keywords.
Defaults are in brackets. The [API](api.md) has each piece's limits.
"""
COMMANDS = """\
<!-- Written by write_reference.py, from the help texts. -->

# Commands

Each follows `dask gpusetup`. `worker`, `plan` and `doctor` also take `--gpu-profile`
and [the pieces' flags](pieces.md), and `worker` takes those of `dask worker`.
"""


def markdown(text):
    return " ".join(text.split()).replace("``", "`")


def meanings(piece):
    """From the docstring's Parameters, where one entry may have several names."""
    parameters = inspect.getdoc(piece).partition("Parameters\n----------\n")[2]
    entries = re.findall(r"^(\w[\w, ]*)\n((?:    .*\n?)+)", parameters, re.M)
    return {name: text for names, text in entries for name in names.split(", ")}


def entry(section, key, field, meaning):
    default = "required"
    if field.default is not MISSING:
        default = f"`{yaml.safe_dump([field.default], default_flow_style=True)[1:-2]}`"
    flags = ", ".join(
        f"`{flag.declaration.split('/')[0]}`"
        for flag in FLAGS
        if flag.setting == f"{section}.{key}"
    )
    brackets = ", ".join(filter(None, [default, flags]))
    return f"- `{key}` ({brackets}): {markdown(meaning)}"


def pieces_page():
    lines = [PIECES]
    for section, piece in BUILT_IN.items():
        summary = markdown(inspect.getdoc(piece).splitlines()[0])
        lines += [f"## `{section}`\n", f"`{piece.__name__}`: {summary}\n"]
        if keys := keys_of(piece):
            known = meanings(piece)
            lines += [entry(section, k, f, known[f.name]) for k, f in keys.items()]
            lines += [""]
    return "\n".join(lines)


def commands_page():
    lines, context = [COMMANDS], click.Context(gpusetup)
    shared = {"--gpu-profile", *(flag.declaration.split("/")[0] for flag in FLAGS)}
    stock = {name for option in dask_worker.main.params for name in option.opts}
    for name in gpusetup.list_commands(context):
        command = gpusetup.get_command(context, name)
        lines += [f"## `{name}`\n", markdown(command.help.split("\n\n")[0]) + "\n"]
        skipped = shared | stock if name == "worker" else shared
        options = [
            option
            for option in command.params
            if isinstance(option, click.Option) and not skipped & set(option.opts)
        ]
        for option in options:
            names = ", ".join(f"`{n}`" for n in option.opts + option.secondary_opts)
            text = markdown(option.help.removeprefix("With --for. "))
            lines += [f"- {names}: {text}"]
        lines += [""] if options else []
    return "\n".join(lines)


PAGES = {"reference/pieces.md": pieces_page, "reference/commands.md": commands_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        (Path(__file__).parent / path).write_text(page())
