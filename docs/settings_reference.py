"""Write settings-reference.md from the pieces and the table of flags."""

import inspect
import re
from dataclasses import MISSING
from pathlib import Path

import yaml

from dask_gpusetup.settings.flags import FLAGS
from dask_gpusetup.settings.sections import BUILT_IN, keys_of

HEAD = """\
<!-- Written by settings_reference.py. Change the pieces' docstrings instead. -->

# Settings reference

Each section goes under `gpusetup:`. [Settings](settings.md) explains the spellings.

These keys belong to no piece, and go only in Dask's config or its variables.

| Key | Meaning |
|---|---|
| `claims-directory` | where workers keep their [claims](pieces/device-assignment.md) |
| `ignore-faults` | GPU faults to ignore: Xid numbers, `ecc`, `row-remap`, `reset` |
| `scheduler-plugin` | with `false`, no [plugin](scheduler-plugin.md) is installed |
"""


def markdown(text):
    return " ".join(text.split()).replace("``", "`").replace("|", "\\|")


def meanings(piece):
    """From the docstring's Parameters, where one entry may have several names."""
    parameters = inspect.getdoc(piece).partition("Parameters\n----------\n")[2]
    entries = re.findall(r"^(\w[\w, ]*)\n((?:    .*\n?)+)", parameters, re.M)
    return {name: text for names, text in entries for name in names.split(", ")}


def row(section, key, field, meaning):
    default = "required"
    if field.default is not MISSING:
        default = f"`{yaml.safe_dump([field.default], default_flow_style=True)[1:-2]}`"
    flags = ", ".join(
        f"`{flag.declaration.split('/')[0]}`"
        for flag in FLAGS
        if flag.setting == f"{section}.{key}"
    )
    return f"| `{key}` | {default} | {flags} | {markdown(meaning)} |"


def page():
    lines = [HEAD]
    for section, piece in BUILT_IN.items():
        summary = markdown(inspect.getdoc(piece).splitlines()[0])
        lines += [f"## `{section}`\n", f"[`{piece.__name__}`](pieces/{section}.md)."]
        lines += [f"{summary}\n"]
        if keys := keys_of(piece):
            known = meanings(piece)
            lines += ["| Key | Default | Flag | Meaning |", "|---|---|---|---|"]
            lines += [row(section, k, f, known[f.name]) for k, f in keys.items()]
            lines += [""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings-reference.md").write_text(page())
