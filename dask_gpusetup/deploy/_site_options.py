"""The file of ``plan --worker-options``: what a site adds to each of its workers.

In a value, ``$NAME``, ``${NAME}`` and ``${NAME:-default}`` are variables of the job,
``~/`` is its home, and ``$$`` is a dollar sign. All else is text, for every manager.
"""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import click
import yaml
from dask.utils import parse_bytes, parse_timedelta
from distributed.cli.dask_worker import main as stock_worker
from distributed.utils import parse_ports

from dask_gpusetup.deploy._job_shape import count
from dask_gpusetup.errors import ConfigError, shortened
from dask_gpusetup.settings.variables import is_of_a_setup

FLAG = "--worker-options"
_OPTIONS = {
    name.removeprefix("--"): option
    for option in stock_worker.params
    if isinstance(option, click.Option) and option.name != "version"
    for name in (*option.opts, *option.secondary_opts)
}
_FOR_PODS = ("namespace", "volumes", "volumeMounts")
_SIZES = ("nworkers", "nthreads", "memory-limit")
#: Dask reads these only when the job has started, after its wait in the queue.
_FORMATS: dict[str, tuple[Callable[[str], object], str]] = {
    "memory-limit": (lambda text: text == "auto" or parse_bytes(text), "16GiB or 0.25"),
    "death-timeout": (parse_timedelta, "60s"),
    "lifetime": (parse_timedelta, "1h"),
    "lifetime-stagger": (parse_timedelta, "5m"),
    "worker-port": (parse_ports, "9000:9100"),
    "nanny-port": (parse_ports, "9000:9100"),
}
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_DOLLAR = re.compile(
    rf"\$(?:\$|(?P<bare>{_NAME})"
    rf"|\{{(?:(?P<name>{_NAME})(?::-(?P<default>[\w./:-]*))?\}})?)"
)


class Variable(NamedTuple):
    name: str
    default: str | None = None


#: A value, as its text and its variables in their order.
Value = list[str | Variable]


@dataclass(frozen=True)
class SiteOptions:
    #: Options of ``dask worker`` without their dashes. A switch has no value.
    options: list[tuple[str, Value | None]] = field(default_factory=list)
    #: A mapping is a Pod's ``valueFrom``.
    env: dict[str, Value | dict[str, Any]] = field(default_factory=dict)
    #: The namespace, volumes and volumeMounts, as far as they were given.
    pod: dict[str, Any] = field(default_factory=dict)

    def flags(self, write: Callable[[Value], str]) -> list[str]:
        return [f"--{k}" if v is None else f"--{k}={write(v)}" for k, v in self.options]

    def has(self, start: str) -> bool:
        """Whether there is an option whose name starts so."""
        return any(name.startswith(start) for name, _ in self.options)

    def for_cpu_group(self) -> SiteOptions:
        kept = [option for option in self.options if option[0] not in _SIZES]
        return dataclasses.replace(self, options=kept)


def refusal(text: str) -> ConfigError:
    return ConfigError(f"{FLAG}: {shortened(text)}")


class _TextLoader(yaml.BaseLoader):
    """Reads each scalar as it was typed: YAML would make 010 an 8, and no a False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise refusal(f"{key!r} is given twice. Keep one.")
        return super().construct_mapping(node, deep)


def read(path: str) -> SiteOptions:
    try:
        content = Path(path).read_bytes()
        texts, typed = yaml.load(content, _TextLoader), yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError) as error:
        why = " ".join(str(error).split())
        raise refusal(f"{path!r} cannot be read as YAML: {why}") from None
    if not isinstance(texts, dict):
        raise refusal(f"{path!r} has no options. Write lines like 'interface: ib0'.")
    found = SiteOptions()
    seen: dict[click.Option, str] = {}
    for key, value in texts.items():
        if key == "env":
            found.env.update(_variables(value or {}, typed[key]))
        elif key in _FOR_PODS:
            found.pod[key] = value if key == "namespace" else _volumes(key, typed[key])
        else:
            name = key.removeprefix("--").replace("_", "-")
            found.options.extend(_option(name, value))
            if seen.setdefault(_OPTIONS[name], key) != key:
                raise refusal(f"{key!r} repeats {seen[_OPTIONS[name]]!r}. Keep one.")
    if found.has("host") and found.has("interface"):
        raise refusal("Dask takes only one of host and interface. Drop one.")
    return found


def _option(name: str, given: Any) -> list[tuple[str, Value | None]]:
    if name not in _OPTIONS:
        close = get_close_matches(name, [*_OPTIONS, "env", *_FOR_PODS], 1, 0.7)
        fix = f"Did you mean {close[0]!r}?" if close else "See `dask worker --help`."
        raise refusal(f"{name!r} is not an option of `dask worker`. {fix}")
    if name == "resources":
        raise refusal("resources are part of the set-up. Give them with --resources.")
    option = _OPTIONS[name]
    if option.is_flag:
        is_on = yaml.SafeLoader.bool_values.get(str(given).lower())
        if is_on is None:
            raise refusal(f"{name} is {given!r}. Write true or false.")
        [other] = {*option.opts, *option.secondary_opts} - {f"--{name}"}
        return [(name if is_on else other.removeprefix("--"), None)]
    texts = given if option.multiple and isinstance(given, list) else [given]
    if given in ("", "~", "null"):
        raise refusal(f"{name} has no value. Give one, or drop the line.")
    if name in ("nthreads", "nworkers"):
        texts = [str(count(name, given, least=1))]
    values = [_value(name, text) for text in texts]
    if name in _FORMATS and len(values[0]) == 1:  # with no variable
        parse, example = _FORMATS[name]
        try:
            parse(given)
        except (ValueError, KeyError, IndexError):
            raise refusal(f"{name} is {given!r}. Write it like {example}.") from None
    return [(name, value) for value in values]


def _variables(texts: Any, typed: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(texts, dict):
        raise refusal(f"env is {texts!r}. Write it like 'env: {{HF_HOME: /data}}'.")
    for name, text in texts.items():
        if not re.fullmatch(_NAME, name):
            raise refusal(f"{name!r} is no variable's name. Use letters, digits and _.")
        if is_of_a_setup(name):
            raise refusal(f"{name} is part of the set-up. Give it by its flag.")
        is_source = isinstance(text, dict)
        yield name, typed.get(name, text) if is_source else _value(name, text)


def _volumes(key: str, given: Any) -> list[dict[str, Any]]:
    needed = ["name"] if key == "volumes" else ["name", "mountPath"]
    if not isinstance(given, list) or not all(
        isinstance(entry, dict) and all(isinstance(entry.get(k), str) for k in needed)
        for entry in given
    ):
        raise refusal(
            f"{key} is {given!r}. Write a list as in a Pod, each entry with its "
            f"{' and '.join(needed)}."
        )
    return given


def _value(name: str, text: Any) -> Value:
    if not isinstance(text, str) or _CONTROL.search(text):
        raise refusal(f"{name} is {text!r}. Write one line of plain text.")
    parts: Value = []
    rest = re.sub("^~/", "$HOME/", text)
    while found := _DOLLAR.search(rest):
        if found[0] == "${":
            raise refusal(
                f"{name} is {text!r}. Write a variable like ${{A}} or ${{A:-/tmp}}, "
                "and a dollar sign as $$."
            )
        variable = found["bare"] or found["name"]
        parts.append(rest[: found.start()])
        parts.append(Variable(variable, found["default"]) if variable else "$")
        rest = rest[found.end() :]
    return [*parts, rest]


def for_shell(value: Value, is_csh: bool = False) -> str:
    """Quote ``value`` as one shell word. An unset variable in it fails the job."""
    words = []
    for part in value:
        if isinstance(part, str):
            # HTCondor expands $(A) even in quotes, so they close after each dollar.
            quoted = "".join(map(shlex.quote, re.findall(r"[^$]*\$|[^$]+", part)))
            words.append(quoted.replace("!", r"\!") if is_csh else quoted)
        elif not is_csh:
            otherwise = "?" if part.default is None else f"-{part.default}"
            words.append(f'"${{{part.name}:{otherwise}}}"')
        elif part.default is None:
            words.append(f'"${{{part.name}}}"')
        else:
            raise refusal(f"csh has no default for ${part.name}. Drop the default.")
    return "".join(words) or "''"


def for_pod(value: Value, known: dict[str, str]) -> str:
    """Write ``value`` for a manifest. ``known`` has the variables set earlier in it."""
    words = []
    for part in value:
        if isinstance(part, str):
            words.append(part.replace("$", "$$"))
        elif (found := known.get(part.name, part.default)) is not None:
            words.append(found)
        else:
            raise refusal(
                f"a Pod has no shell to expand ${part.name}. Set it under env first, "
                "or write the value out."
            )
    return "".join(words)
