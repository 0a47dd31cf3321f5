"""YAML as people write it, read strictly and within limits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dask_gpusetup.errors import ConfigError

MOST_BYTES = 64 * 1024
MOST_DEPTH = 20
MOST_VALUES = 20_000  # counting every use of an alias in full
_TOO_DEEP = f"nesting is deeper than {MOST_DEPTH} levels"
# Debris in YAML that was pasted from a web page, and the fix for each kind.
_PASTED = {
    "```": "Remove the lines of backticks around it",
    "\N{NO-BREAK SPACE}": "Replace its non-breaking spaces",
}


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(
            f"{str(path)!r:.300} cannot be read ({reason}). Check the path."
        ) from None
    if (found := parse(content, str(path))) is None:
        raise ConfigError(
            f"{path} is empty. For the defaults, write 'extends: default'."
        )
    return found


def parse(content: bytes, source: str) -> Any:
    """``content`` is UTF-8, or UTF-16 with a byte-order mark."""
    if len(content) > MOST_BYTES:
        raise ConfigError(
            f"{source} is larger than {MOST_BYTES} bytes. Is it the right file?"
        )
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).replace("character '\\t'", "a tab")
        fixes = (fix for text, fix in _PASTED.items() if text.encode() in content)
        fix = next(fixes, "Fix the YAML")
        raise ConfigError(f"In {source}{line}: {problem}. {fix}.") from None
    except RecursionError:
        raise ConfigError(f"In {source}: {_TOO_DEEP}. Fix the YAML.") from None
    except yaml.YAMLError as error:
        reason = getattr(error, "reason", error)
        raise ConfigError(
            f"{source} is not text ({reason}). Save it as UTF-8."
        ) from None
    except (ValueError, OverflowError) as error:  # an escape that is no character
        raise ConfigError(f"In {source}: {error}. Fix the YAML.") from None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        # Check first: until now an alias is only a reference, and costs nothing.
        for count, part in enumerate(_walk(node, []), 1):
            if count > MOST_VALUES:
                raise _refusal(f"there are more than {MOST_VALUES} values", part)
            _check_pairs(part)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and _is_misread(node):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            problem = f"{node.value!r:.40} cannot be read as {node.tag.split(':')[-1]}"
            raise _refusal(problem, node) from None


def _is_misread(node: yaml.ScalarNode) -> bool:
    """YAML takes 010 for 8, 1:3 for 63, and a directory's name for a date."""
    kind = node.tag.removeprefix("tag:yaml.org,2002:")
    if kind in ("int", "float"):
        return bool(re.match("[-+]?0[0-9_]|.*:", node.value))
    return kind == "timestamp"


def _walk(node: yaml.Node, parents: list[yaml.Node]) -> Iterator[yaml.Node]:
    """Yield ``node`` and all within it, an alias's target each time that it is used."""
    if node in parents:
        raise _refusal("an alias contains itself", node)
    if len(parents) >= MOST_DEPTH:
        raise _refusal(_TOO_DEEP, node)
    yield node
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else [item]:
                yield from _walk(child, [*parents, node])


def _check_pairs(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, value in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _refusal(f"the key {key.value!r:.80} is repeated", key)
            seen.add(key.value)
            # Refuse a key with no value: YAML reads null, which turns a limit off.
            if value.tag.endswith(":null") and not value.value:
                problem = "has no value after it, and no keys indented under it"
                raise _refusal(f"the key {key.value!r:.80} {problem}", key)


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
