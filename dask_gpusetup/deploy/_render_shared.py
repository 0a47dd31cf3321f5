"""What the writers of ``plan --for`` share: reading its flags, and writing YAML."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from typing import Any

import yaml

from dask_gpusetup.deploy._job_shape import host_memory, word
from dask_gpusetup.errors import ConfigError

#: The job's flags by keyword, with ``manager``, ``gpus``, ``site`` and ``cpu_setup``.
Given = dict[str, Any]


def pick(given: Given, *names: str) -> Given:
    return {name: given[name] for name in names if name in given}


def memory(given: Given) -> int:
    default = f"{16 * max(given['gpus'], 1)}GiB"
    return host_memory("--memory ", given.get("memory", default))


def pairs(flag: str, texts: Iterable[str], example: str) -> dict[str, str]:
    """The ``NAME=VALUE`` pairs in ``texts``, with spaces or commas between them."""
    found = {}
    for pair in " ".join(texts).replace(",", " ").split():
        if not (match := re.fullmatch("([^=]+)=([^=]+)", pair)):
            raise ConfigError(f"{flag} {pair!r} is not like {example}. Write it so.")
        if match[1] in found:
            raise ConfigError(f"{flag} has {match[1]!r} twice. Keep one.")
        found[match[1]] = match[2]
    return found


def image(given: Given) -> str | None:
    if "image" in given:
        return word("--image", given["image"], "my/image:1", also="/:@")
    warnings.warn(
        "Dask's own image lacks dask-gpusetup. Name yours with --image.", stacklevel=1
    )
    return None


class _ForPeople(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: Any = None) -> Any:
        if "\n" in value:
            style = "|"
        # To Go's YAML, unlike Python's, these are numbers or a yes and a no.
        elif tag.endswith(":str") and re.fullmatch(
            r"(?i)[yn]|[\d.+-][\d.eox+-]*", value
        ):
            style = "'"
        return super().represent_scalar(tag, value, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def as_yaml(*documents: Given) -> str:
    return yaml.dump_all(documents, Dumper=_ForPeople, sort_keys=False, width=2**20)
