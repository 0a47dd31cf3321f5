"""Run all the checks, in the order in which they depend on each other."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dask_gpusetup.diagnostics.doctor import host_checks, script, trials, versions
from dask_gpusetup.diagnostics.finding import Finding, from_error
from dask_gpusetup.diagnostics.plan import settings_with_sources
from dask_gpusetup.errors import ConfigError, SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.model.piece import plan_for
from dask_gpusetup.routes.setup import GPUSetup
from dask_gpusetup.settings import sources

# The only variables that --json shows, since its output is for public bug reports.
_VARIABLES = (
    *("CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES"),
    *("NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
    *("UCX_NET_DEVICES", "UCX_TLS"),
)


@dataclass
class Examination:
    flags: Mapping[str, Any]
    nworkers: int | None
    nthreads: int | None
    #: A script and its arguments, or nothing.
    script: Sequence[str]
    trials: bool
    #: For each process that is started.
    timeout: float
    #: What the checks have learnt so far, for a bug report.
    facts: dict[str, Any] = field(default_factory=dict)

    def findings(self) -> Iterator[Finding]:
        libraries = versions.installed_libraries()
        self.facts |= {
            "python": platform.python_version(),
            "platform": platform.platform(),
            "libraries": {library.name: library.version for library in libraries},
            "environment": {n: os.environ[n] for n in _VARIABLES if n in os.environ},
        }
        setup = GPUSetup()
        try:
            layers = sources.all_layers(self.flags)
            setup = GPUSetup._from_layers(layers)
        except ConfigError as error:
            fix = "Fix the setting. The other checks go on without any piece"
            yield Finding("fault", "settings", str(error), fix)
        else:
            self.facts["settings"] = settings_with_sources(layers)
            yield Finding("ok", "settings", repr(setup))

        try:
            host = inventory.read_host()
            visible = inventory.inherited(host)
            driver = versions.driver_versions()
        except SetupError as error:
            yield from_error("driver", error)
            yield from versions.check_libraries(libraries, None)
            return
        self.facts |= {"driver": driver, "gpus": list(map(asdict, host.devices))}
        yield versions.check_driver(driver)
        yield from versions.check_libraries(libraries, driver["cuda"])
        yield from host_checks.check_visible(host, visible)
        yield from host_checks.check_gpu_monitor(visible.devices)
        yield from host_checks.check_mig(host)
        yield from host_checks.check_faults(visible.devices)
        try:
            yield from self._check_slots(setup)
        except SetupError as error:
            yield from_error("set-up", error)
        if self.script:
            yield script.check_script(self.script, self.timeout)

    def _check_slots(self, setup: GPUSetup) -> Iterator[Finding]:
        slots = setup.slots()
        assignment = setup._assignment
        if firsts := [slot for slot in slots if slot.device and slot.index == 0]:
            devices = [device for slot in firsts for device in slot.devices]
            nworkers = self.nworkers or len(slots)
            yield from host_checks.check_compute_mode(devices, assignment, nworkers)
            yield from host_checks.check_cpus(devices)
            yield from host_checks.check_claims(devices, assignment, nworkers)
            yield host_checks.check_threads(
                self.nthreads, nworkers, assignment.gpus_per_worker
            )
        for slot in slots:
            for piece in setup:
                plan_for(piece, slot)
        if self.trials:
            yield from trials.run_trials(setup, firsts or slots, self.timeout)
