"""The lines of a job script's prologue that hold a set-up.

``shell`` is ``sh``, ``csh``, or one of dask-jobqueue's two special cases: ``htcondor``
joins the lines with ``;``, and ``local`` splits them into words and runs no shell.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from dask_gpusetup.deploy._job_shape import JobShape
from dask_gpusetup.runtime.job_end import START_VARIABLE, WALLTIME_VARIABLE
from dask_gpusetup.settings import variables
from dask_gpusetup.settings.travel import SETTINGS_VARIABLE

_SET = {"csh": "setenv {} {}", "local": "env {}={}"}
_UNSET = {"csh": "unsetenv {}", "local": "env -u {}"}
# A line that sets or unsets one variable, and does nothing else.
_VARIABLE = re.compile(
    r"(?:export|setenv|unset|unsetenv|env(?: -u)?) (\w+)"
    r"(?:[= ](?:'[^']*'|`[^`]*`|[^\s;&|]*))?"
)
_WHOLE_NODE = "# Where Slurm grants no GPUs by name, the node's own are this job's."


def setup_lines(shape: JobShape, shell: str) -> list[str]:
    env = shape.env(quoted=shell != "local")
    comment = variables.comment_on(env[SETTINGS_VARIABLE])
    quote = str if shell == "local" else shlex.quote
    # A job inherits this process's variables, which would add to the set-up.
    inherited = sorted(filter(variables.is_of_a_setup, os.environ.keys() - env.keys()))
    return [
        *([comment] if comment and shell in ("sh", "csh") else []),
        *(set_line(name, quote(value), shell) for name, value in env.items()),
        *map(_UNSET.get(shell, "unset {}").format, filter(str.isidentifier, inherited)),
    ]


def set_line(name: str, word: str, shell: str) -> str:
    return _SET.get(shell, "export {}={}").format(name, word)


def walltime_lines(seconds: int | None, shell: str, is_slurm: bool) -> list[str]:
    """Export the job's start and time limit. On Slurm, the start alone may do."""
    # Backquotes, since csh has no $(), and HTCondor takes it for a macro.
    start = set_line(START_VARIABLE, "`date +%s`", shell)
    if seconds:
        return [start, set_line(WALLTIME_VARIABLE, str(seconds), shell)]
    # A job that another has submitted inherits that one's limit.
    inherited = [WALLTIME_VARIABLE] if WALLTIME_VARIABLE in os.environ else []
    unset = map(_UNSET.get(shell, "unset {}").format, inherited)
    return [*([start] if is_slurm else []), *unset]


def whole_node_lines(shape: JobShape, shell: str) -> list[str]:
    """For Slurm without GRES, where a worker takes no GPU unless it is told to."""
    if shape.setup._assignment.devices is not None:
        return []
    first = ",".join(map(str, range(shape.gpus)))
    if shell == "csh":
        line = "if (! $?CUDA_VISIBLE_DEVICES && ! $?SLURM_JOB_GPUS) setenv {} {}"
    else:
        line = (
            '[ -n "${{CUDA_VISIBLE_DEVICES+set}}${{SLURM_JOB_GPUS-}}" ] || export {}={}'
        )
    return [f"{_WHOLE_NODE}\n{line.format('CUDA_VISIBLE_DEVICES', first)}"]


def without_setup(lines: Sequence[str]) -> tuple[list[str], bool]:
    """The other lines, and whether there was a set-up among ``lines``."""
    named = [(_name_in(line), line) for line in lines if line]
    kept = variables.without_setup({name: None for name, _ in named})
    kept = {k: None for k in kept if k not in (START_VARIABLE, WALLTIME_VARIABLE)}
    ours = (_WHOLE_NODE, variables.COMMENT)
    rest = [line for name, line in named if name in kept and not line.startswith(ours)]
    return rest, any(name == SETTINGS_VARIABLE for name, _ in named)


def _name_in(line: str) -> str:
    return found[1] if (found := _VARIABLE.fullmatch(line)) else ""
