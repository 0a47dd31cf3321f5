"""How each batch system is asked for GPUs.

The functions work on dask-jobqueue's options, in which ``job_extra_directives`` and
``resource_spec`` have already been filled in from Dask's config.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes

from dask_gpusetup.deploy._job_shape import mebibytes
from dask_gpusetup.errors import ConfigError

Options = dict[str, Any]
DIRECTIVES = "job_extra_directives"
SPEC = "resource_spec"
# A line to drop once its GPUs are cut out: an option with no value, or the `select=`
# that `_pbs` wrote from `cores` and `memory`.
_NOTHING_LEFT = r"(--gres|-l)[= '\"]*|select=1:ncpus=\d+:mem=\d+MB"


@dataclass(frozen=True)
class BatchSystem:
    #: Matches a whole request for GPUs. Its group ``n`` is their number, if given,
    #: and ``kept`` is leading text that stays when the request is removed.
    pattern: str
    #: ``ask(options, gpus, gpu_type)`` returns the options that it changes.
    ask: Callable[[Options, int, str | None], Options]

    def requested(self, options: Options) -> int | None:
        """How many GPUs the options already ask for."""
        for line in own_lines(options):
            if found := re.search(self.pattern, line):
                return int(found["n"] or 1)
        return None

    def without_request(self, options: Options) -> Options:
        directives = options[DIRECTIVES]
        if isinstance(directives, dict):
            ours = re.compile(r"(request|require)_?gpus", re.IGNORECASE)
            kept = {k: v for k, v in directives.items() if not ours.fullmatch(k)}
            return {**options, DIRECTIVES: kept}
        lines = [line for line in map(self._cut, directives) if line]
        spec = {SPEC: self._cut(options[SPEC]) or None} if options.get(SPEC) else {}
        return {**options, DIRECTIVES: lines, **spec}

    def _cut(self, line: str) -> str:
        rest, cuts = re.subn(self.pattern, _kept, line)
        if not cuts:
            return line
        rest = re.sub(r"(^|[= '\"]),", r"\1", rest).strip()
        return "" if re.fullmatch(_NOTHING_LEFT, rest) else rest


def _kept(found: re.Match[str]) -> str:
    return found.groupdict().get("kept") or ""


def own_lines(options: Options) -> Iterator[str]:
    directives = options[DIRECTIVES]
    if isinstance(directives, dict):
        directives = [f"{key} = {value}" for key, value in directives.items()]
    yield from directives
    yield options.get(SPEC) or ""


def _extend(options: Options, pattern: str, addition: str) -> Options | None:
    """Put ``addition`` after the first match in the user's own lines, if any."""
    lines = [options.get(SPEC) or "", *options[DIRECTIVES]]
    for at, line in enumerate(lines):
        if found := re.search(pattern, line):
            lines[at] = line[: found.end()] + addition + line[found.end() :]
            return {DIRECTIVES: lines[1:]} if at else {SPEC: lines[0]}
    return None


def _add(options: Options, line: str) -> Options:
    return {DIRECTIVES: [*options[DIRECTIVES], line]}


def _refuse_type(gpu_type: str | None, system: str) -> None:
    if gpu_type:
        raise ConfigError(
            f"gpu_type={gpu_type!r} has no standard spelling on {system}. "
            "Choose the model with queue= or resource_spec=, in your site's words."
        )


def _slurm(options: Options, gpus: int, gpu_type: str | None) -> Options:
    gres = f"gpu:{gpu_type}:{gpus}" if gpu_type else f"gpu:{gpus}"
    # A second --gres would replace the first.
    merged = _extend(options, r"--gres[= ]['\"]?[^\s'\"]+", f",{gres}")
    return merged or _add(options, f"--gres={gres}")


def _pbs(options: Options, gpus: int, gpu_type: str | None) -> Options:
    _refuse_type(gpu_type, "PBS")
    chunk = _extend(options, r"\bselect=[^\s,+'\"]+", f":ngpus={gpus}")
    torque = _extend(options, r"\bnodes=[^\s,+'\"]+", f":gpus={gpus}")
    if merged := chunk or torque:
        return merged
    if options.get(SPEC):
        return _add(options, f"-l ngpus={gpus}")
    # PBS refuses a job-wide request beside the chunk that dask-jobqueue would write.
    size = mebibytes(parse_bytes(options["memory"]))
    return {SPEC: f"select=1:ncpus={options['cores']}:mem={size}MB:ngpus={gpus}"}


def _lsf(options: Options, gpus: int, gpu_type: str | None) -> Options:
    model = f":gmodel={gpu_type}" if gpu_type else ""
    return _add(options, f'-gpu "num={gpus}:j_exclusive=yes{model}"')


def _sge(options: Options, gpus: int, gpu_type: str | None) -> Options:
    _refuse_type(gpu_type, "SGE")
    return _add(options, f"-l gpu={gpus}")


def _htcondor(options: Options, gpus: int, gpu_type: str | None) -> Options:
    asked: Options = {"request_gpus": gpus}
    if gpu_type:
        if any(key.lower() == "require_gpus" for key in options[DIRECTIVES]):
            raise ConfigError(
                f"gpu_type={gpu_type!r} would replace your own require_gpus. "
                "Drop one of the two."
            )
        asked["require_gpus"] = f'regexp("{gpu_type}", DeviceName, "i")'
    return {DIRECTIVES: {**options[DIRECTIVES], **asked}}


#: By dask-jobqueue's name for the system.
SYSTEMS = {
    "slurm": BatchSystem(
        r"(?:(?P<kept>--gres[= ]['\"]?(?:[^\s'\"]+?(?=,))??),?gpu(?=[:,\s'\"]|$)"
        r"(?::(?!\d+(?![\w.+-]))[\w.+-]+)?:?"
        r"|(?<!\S)(?:--gpus(?:-per-node|-per-task)?[= ]|-G ?)(?:[\w.+-]+:)?)"
        r"(?P<n>\d+)?",
        _slurm,
    ),
    "pbs": BatchSystem(r"[:,]?\bn?gpus=(?P<n>\d+)", _pbs),
    "lsf": BatchSystem(r"(?<!\S)-gpu\s+(?:\S*?num=(?P<n>\d+))?\S*", _lsf),
    "sge": BatchSystem(r"(?i),?\b(?:n?gpus?|gpu_card)=(?P<n>\d+)", _sge),
    "htcondor": BatchSystem(r"(?i)^request_?gpus = (?P<n>\d+)?", _htcondor),
}
