"""``plan --for`` a batch system: a job script, as dask-jobqueue writes it."""

from __future__ import annotations

import functools
import math
import re
import shlex
import sys
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import dask

from dask_gpusetup import values
from dask_gpusetup.compat.launch import is_ucx
from dask_gpusetup.deploy import (
    _prologue,
    _protocols,
    _walltime,
    _worker_flags,
    jobqueue,
)
from dask_gpusetup.deploy._batch_systems import DIRECTIVES
from dask_gpusetup.deploy._job_shape import manager_module, word
from dask_gpusetup.deploy._render_shared import Given, memory, pick
from dask_gpusetup.deploy._site_options import Variable, for_shell, refusal
from dask_gpusetup.errors import ConfigError
from dask_gpusetup.routes.command_line import PRELOAD
from dask_gpusetup.routes.setup import GPUSetup


class _System(NamedTuple):
    cluster_class: str
    #: dask-jobqueue's keyword for who is charged.
    account: str = ""
    #: The directive that makes ``{}`` jobs of one script.
    array: str = ""
    #: The command that submits its standard input.
    submit: str = ""


SYSTEMS = {
    "slurm": _System("SLURMCluster", "account", "--array=1-{}", "sbatch"),
    "pbs": _System("PBSCluster", "account", "-J 1-{}", "qsub"),
    "lsf": _System("LSFCluster", "project", '-J "dask-worker[1-{}]"', "bsub"),
    "sge": _System("SGECluster", "project", "-t 1-{}", "qsub"),
    "htcondor": _System("HTCondorCluster"),
}
# Sites have names like abc@v100, and Slurm takes a list of partitions.
_IN_NAMES = "@,:/"
_ADDRESS = "DASK_SCHEDULER_ADDRESS"
_ARGS, _PROLOGUE = "worker_extra_args", "job_script_prologue"
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""")
# The options that dask-jobqueue writes itself, from a keyword or a job's property.
_KEYWORDS = ("death-timeout", "local-directory", "interface", "protocol")
_PROPERTIES = {
    "nthreads": "worker_process_threads",
    "memory-limit": "worker_process_memory",
}


def job_scripts(setup: GPUSetup, given: Given) -> str:
    """One script, or with a CPU group, what submits both."""
    system = SYSTEMS[given["manager"]]
    main = _script(setup, given, system)
    if "cpu_jobs" not in given:
        return main
    cpu = {k: v for k, v in given.items() if k not in ("gpu_type", "queue")}
    cpu |= {"gpus": 0, "jobs": given["cpu_jobs"], "site": given["site"].for_cpu_group()}
    if "cpu_queue" in given:
        cpu["queue"] = word("--cpu-queue", given["cpu_queue"], "cpu", _IN_NAMES)
    beside = _script(given["cpu_setup"], cpu, system)
    if not system.submit:
        # A submit file's commands last until they are replaced, so GPUs come last.
        return beside + "\n" + main.partition("\n")[2]
    blocks = [
        f"{system.submit} <<'END_OF_JOB'\n{s}END_OF_JOB\n" for s in (main, beside)
    ]
    heading = "#!/bin/sh\n# Run this with sh. It submits the GPU jobs and the CPU jobs."
    return "\n".join([f"{heading}\nset -e\n", *blocks])


def requested_gpus(given: Given) -> int | None:
    system = SYSTEMS[given["manager"]]
    return jobqueue._JobOptions(_cluster(system), _options(given, system)).requested()


def _cluster(system: _System) -> Any:
    module = manager_module("dask_jobqueue", "dask-jobqueue")
    return getattr(module, system.cluster_class)


def _script(setup: GPUSetup, given: Given, system: _System) -> str:
    manager, cluster_class = given["manager"], _cluster(system)
    own = _options(given, system)
    if not given["gpus"] and "cpu_jobs" in given:
        own = jobqueue._without_setup(cluster_class, own)
    own, shell = _with_site(given, cluster_class, own)
    address = for_shell([Variable(_ADDRESS)], shell == "csh")
    if _worker_flags.value_of("--scheduler-file", own[_ARGS]) is not None:
        if "scheduler" in given:
            raise ConfigError(
                "--scheduler contradicts the workers' scheduler-file. Drop one of them."
            )
        address = ""
    elif "scheduler" in given:
        address = shlex.quote(_address(given["scheduler"]))
        protocol = given["scheduler"].rpartition("://")[0]
        _protocols.check_command(setup, [protocol])
        if given["site"].has("tls-") and protocol in ("", "tcp"):
            raise ConfigError(
                f"--scheduler {address} is not on TLS, but the workers' options are. "
                "Start the address with tls://."
            )
        if is_ucx(protocol):
            own["protocol"] = protocol
    options = jobqueue.options(setup, cluster_class, **own)
    directives, jobs = options[DIRECTIVES], given.get("jobs", 1)
    # Unlike Slurm and LSF, the others give a job only the variables that it names.
    if address and "scheduler" not in given and _ADDRESS not in given["site"].env:
        if manager == "htcondor":
            directives.setdefault("getenv", _ADDRESS)
        elif manager in ("pbs", "sge"):
            directives.append(f"-v {_ADDRESS}")
    # Grid Engine ignores the #! line by default, and may run csh, which has no export.
    if manager == "sge" and _worker_flags.value_of("-S", directives) is None:
        shebang = dask.config.get("jobqueue.sge.shebang") or ""
        if found := re.search(r"[\w./-]*sh\b", shebang):
            directives.append(f"-S {PurePosixPath('/bin', found[0])}")
    if jobs > 1 and system.array:
        directives.append(system.array.format(jobs))
    # --preload lets the user add our flags to the script by hand. Leave it out if there
    # are other preloads, which it would replace.
    flags = options[_ARGS]
    has_preload = re.search(r"--preload(?!-)", " ".join(map(str, flags)))
    if not (has_preload or dask.config.get("distributed.worker.preload")):
        flags.append(f"--preload={PRELOAD}")

    name = "NAME_OF_JOB"
    script = _job_script(cluster_class.job_cls, address, {**options, "name": name})
    if jobs > 1 and manager == "lsf":  # An array is part of the job's one name.
        script = re.sub("#BSUB -J .*\n", "", script, count=1)
    if jobs > 1 and manager == "htcondor":
        script = f"{script.rstrip()} {jobs}\n"
    # Drop the name: the script may be submitted many times, and names must be unique.
    return re.sub(f" +--name {name}|batch_name = {name}\n", "", script)


def _with_site(given: Given, cluster_class: type, own: Given) -> tuple[Given, str]:
    """``own`` with the site's flags and variables after the configured ones.

    Also returns the job's kind of shell.
    """
    site, job = given["site"], jobqueue._JobOptions(cluster_class, own)
    own, shell = job.options, job.shell()
    sources = [name for name, value in site.env.items() if isinstance(value, dict)]
    for name in (*site.pod, *sources):
        raise refusal(f"{name} is written for Pods, not {given['manager']}. Drop it.")
    write = functools.partial(for_shell, is_csh=shell == "csh")
    own[_ARGS] += site.flags(write)
    if (workers := _worker_flags.value_of("--nworkers", own[_ARGS]) or "").isdecimal():
        own["processes"] = int(workers)
    if protocol := _worker_flags.value_of("--protocol", own[_ARGS]):
        own["protocol"] = protocol
    lines = own[_PROLOGUE]
    at = len(lines)
    while at and lines[at - 1].endswith("\\"):  # a wrapper of the worker's command
        at -= 1
    lines[at:at] = [_prologue.set_line(k, write(v), shell) for k, v in site.env.items()]
    return own, shell


def _job_script(job_class: type, address: str, options: Given) -> str:
    """Render the script. An extra flag replaces dask-jobqueue's own of that name."""
    words = _SHELL_WORD.findall(" ".join(map(str, options[_ARGS])))
    flags = _worker_flags.once_each(words)
    taken = {
        name: re.sub("^[^= ]+[= ]", "", " ".join(flags.pop(name)))
        for name in (*_KEYWORDS, *_PROPERTIES)
        if name in flags
    }
    properties = {_PROPERTIES[k]: v for k, v in taken.items() if k in _PROPERTIES}
    keywords: Given = {
        k.replace("-", "_"): v for k, v in taken.items() if k in _KEYWORDS
    }
    keywords[_ARGS] = [" ".join(group) for group in flags.values()]
    job = type(job_class.__name__, (job_class,), properties)
    return str(job(address, **options | keywords).job_script())


def _options(given: Given, system: _System) -> Given:
    """The keywords for `jobqueue.options` that the flags stand for."""
    manager = given["manager"]
    configured = dask.config.get(f"jobqueue.{manager}")

    def get(key: str) -> Any:
        return dask.config.get(key, None, config=configured)

    own = pick(given, "gpus", "gpu_type", "cores", "request_gpus")
    own["python"] = get("python") or shlex.quote(sys.executable)
    if "memory" in given or not get("memory"):
        own["memory"] = memory(given)
    if "queue" in given:
        own["queue"] = word("--queue", given["queue"], "gpu", _IN_NAMES)
    lines = [_directive(line, manager) for line in given.get("directive", ())]
    before = get(DIRECTIVES) or get("job_extra")
    seconds = _seconds(given["walltime"]) if "walltime" in given else None
    account = given.get("account")
    if account is not None:
        word("--account", account, "physics", _IN_NAMES)
    if manager == "htcondor":
        asked = {"allowed_execute_duration": seconds, "accounting_group": account}
        asked = {key: value for key, value in asked.items() if value}
        asked |= dict(re.split(r"\s*=\s*", line, maxsplit=1) for line in lines)
        return own | {
            "disk": get("disk") or "10GB",
            DIRECTIVES: {**(before or {}), **asked},
        }
    if lines:
        own[DIRECTIVES] = [*(before or ()), *lines]
    if _walltime.replaces_walltime(manager, lines):
        if seconds:
            raise ConfigError("--walltime and a --directive both set it. Keep one.")
        skipped = get("job_directives_skip") or ()
        own["job_directives_skip"] = [*skipped, _walltime.DIRECTIVE[manager]]
    if account:
        own[system.account] = account
    if seconds and manager == "lsf":
        own["walltime"] = "{}:{:02}".format(*divmod(math.ceil(seconds / 60), 60))
    elif seconds:
        own["walltime"] = (
            f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        )
    return own


def _directive(line: str, manager: str) -> str:
    pattern, example = r"-.+", "-C a100"
    if manager == "htcondor":
        pattern, example = r"[\w.+]+\s*=\s*\S.*(?<!\\)", "request_disk = 50GB"
    if not (line.isprintable() and re.fullmatch(pattern, line := line.strip())):
        raise ConfigError(
            f"--directive {line!r} is not one line like {example!r}. "
            "Write it so, and repeat the flag for more lines."
        )
    return line


def _seconds(text: str) -> int:
    # Refuse 30 and 1:30: the batch systems disagree on their units.
    seconds = 0.0
    if found := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", text):
        units = zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)
        seconds = sum(int(number) * unit for number, unit in units)
    elif text[:1].isdecimal() and text[-1].isalpha():
        with suppress(ValueError):
            seconds = values.seconds(text)
    if not 1 <= seconds < 2**31:
        raise ConfigError(
            f"--walltime {text!r} is not a clear length of time. "
            "Write it like 04:00:00, 2-00:00:00, 4h or 90m."
        )
    return math.ceil(seconds)


def _address(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/\[\]-]*", text):
        raise ConfigError(f"--scheduler {text!r} is not like tcp://10.0.0.5:8786.")
    return text
