"""The time limit that a job's header asks for, as each batch system reads it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

#: By dask-jobqueue's name for the system: the directive that it writes for `walltime`.
DIRECTIVE = {
    "slurm": "#SBATCH -t ",
    "pbs": "#PBS -l walltime=",
    "lsf": "#BSUB -W ",
    "sge": "#$ -l h_rt=",
    "oar": "#OAR -l walltime=",
}
# What comes before each kind of limit. Grid Engine's soft one kills a worker too.
_LIMITS = {
    "slurm": [r"(?<!\S)(?:-t\s*|--time[=\s]+)"],
    "pbs": [r"(?<![\w.])walltime="],
    "lsf": [r"(?<!\S)-W(?!e)\s*"],
    "sge": [r"\bh_rt=", r"\bs_rt="],
    "oar": [r"\bwalltime="],
    "htcondor": [
        rf"(?i)^{name} = "
        for name in (
            "allowed_execute_duration",
            "allowed_job_duration",
            r"(?:\+|MY\.)MaxRuntime",
        )
    ],
}
_DAY, _HOUR, _MINUTE = 86400, 3600, 60
# The unit of each number, by what stands between the numbers.
_CLOCK = {"::": (_HOUR, _MINUTE, 1)}
_UNITS: dict[str, dict[str, tuple[int, ...]]] = {
    "slurm": {
        "": (_MINUTE,),
        ":": (_MINUTE, 1),
        **_CLOCK,
        "-": (_DAY, _HOUR),
        "-:": (_DAY, _HOUR, _MINUTE),
        "-::": (_DAY, _HOUR, _MINUTE, 1),
    },
    "pbs": {"": (1,), ":": (_MINUTE, 1), **_CLOCK, ":::": (_DAY, _HOUR, _MINUTE, 1)},
    "lsf": {"": (_MINUTE,), ":": (_HOUR, _MINUTE)},
    "sge": {"": (1,), **_CLOCK},
    "oar": {"": (_HOUR,), ":": (_HOUR, _MINUTE), **_CLOCK},
    "htcondor": {"": (1,)},
}


def replaces_walltime(system: str, lines: Iterable[str]) -> bool:
    """Whether one of these directives sets the limit that ``walltime`` does."""
    return any(re.search(_LIMITS[system][0], line) for line in lines)


def _stated(system: str, header: Iterable[str]) -> list[str]:
    """The value of each kind of limit in these lines. Of several, the last."""
    text = "\n".join(header)
    patterns = (rf"""{before}['"]?([^\s,'"]+)""" for before in _LIMITS.get(system, ()))
    return [found[-1] for p in patterns if (found := re.findall(p, text, re.MULTILINE))]


def seconds(system: str, header: Iterable[str]) -> int | None:
    """The shortest limit in ``header``. ``None`` if there is none that can be read."""
    limits = (_seconds(system, text) for text in _stated(system, header))
    return min(filter(None, limits), default=None)


def _seconds(system: str, text: str) -> int | None:
    text = re.sub(r"\.\d*$", "", text)  # PBS takes fractions of a second.
    if not (units := _UNITS[system].get(re.sub("[0-9]", "", text))):
        return None
    numbers = (int(number or 0) for number in re.split("[:-]", text))
    total = sum(n * unit for n, unit in zip(numbers, units, strict=True))
    if text.startswith("-"):  # Slurm's -1 is no limit.
        return None
    return math.ceil(total / _MINUTE) * _MINUTE if system == "slurm" else total
