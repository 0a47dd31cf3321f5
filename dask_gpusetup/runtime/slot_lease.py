"""A slot that this process has taken: claimed, and written to the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import dask

from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import Device, Host, bare_uuid
from dask_gpusetup.model.piece import attribute_errors_to
from dask_gpusetup.model.plan import Plan
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.pieces.device_assignment import (
    DeviceAssignment,
    candidates,
    check_gpu_not_required,
    make_slot,
)
from dask_gpusetup.runtime.environment import temporary_environment

if TYPE_CHECKING:
    from dask_gpusetup.hardware.claims import Claim

# Not $TMPDIR, which differs between the jobs that must meet here.
_DEFAULT_CLAIMS_DIRECTORY = "/tmp/dask-gpusetup-claims"
_START_LATER = (
    "Choose the GPU earlier, with --preload dask_gpusetup or --preload-nanny "
    "dask_gpusetup, or move the import that starts CUDA into a task or --pre-import "
    "(`dask gpusetup doctor --script` finds it)"
)
_START_ANEW = "Start new workers with this assignment"


def claims_directory() -> Path:
    # A nanny's config can hide the variables that it sets for its worker.
    configured = dask.config.get("gpusetup.claims-directory", None) or os.environ.get(
        "DASK_GPUSETUP__CLAIMS_DIRECTORY"
    )
    return Path(str(configured or _DEFAULT_CLAIMS_DIRECTORY)).expanduser().absolute()


class Seat:
    """The worker's hold on its GPU. The share can change later; the GPU cannot.

    ``assignment=None`` is for a piece that came without one: the worker stays where
    CUDA has started, and otherwise gets the default assignment. ``given`` lists the
    UUIDs of a slot that a launcher has chosen, the worker's own first. ``move``
    is for a process that can still change GPUs though CUDA has started.
    """

    def __init__(
        self,
        assignment: DeviceAssignment | None,
        given: Sequence[str] | None = None,
        move: Callable[[Device], None] | None = None,
    ) -> None:
        self.assignment = assignment or DeviceAssignment()
        self.slot = Slot()
        self._held = ExitStack()
        self._early = ExitStack()
        self._claim: Claim | None = None
        self._given = given
        started = driver.started_on()
        if assignment is None and started and given is None and move is None:
            self._given = started
        with ExitStack() as on_error:
            on_error.callback(self.release_claim)
            self._take(self.assignment, staying=False, move=move)
            on_error.pop_all()

    def change(self, assignment: DeviceAssignment) -> None:
        """Hold the same GPU on other terms, or raise and keep the present ones."""
        self._held.close()
        try:
            self._take(assignment, staying=True)
        except SetupError:
            self._hold(self.assignment, self.slot)
            if self.slot.device:
                self._claim_among([self.slot.device], self.assignment)
            raise

    def keep_in_effect(self, plan: Plan) -> None:
        """Set a plan's variables and config now, for as long as the seat is held."""
        self._early.enter_context(temporary_environment(plan.env, plan.config))

    def refresh(self) -> None:
        if self._claim:
            self._claim.refresh()

    def release_claim(self) -> None:
        if self._claim:
            self._claim.release()
            self._claim = None

    def release(self) -> None:
        """Give up the claim, and put the inherited variables back."""
        self.release_claim()
        self._early.close()
        self._held.close()

    def _take(
        self,
        assignment: DeviceAssignment,
        staying: bool,
        move: Callable[[Device], None] | None = None,
    ) -> None:
        with attribute_errors_to(assignment):
            slot = self._choose(assignment, staying)
            if staying and slot.device != self.slot.device:
                raise self._cannot_move()
            if move and slot.device and not assignment.hide_peers:
                move(slot.device)
            _check_not_too_late(
                assignment, slot, _START_ANEW if staying else _START_LATER
            )
        self._hold(assignment, slot)

    def _cannot_move(self) -> SetupError:
        return SetupError(
            f"this worker has {self.slot.device or 'no GPU'}, "
            "and cannot change GPUs while it runs",
            _START_ANEW,
        )

    def _hold(self, assignment: DeviceAssignment, slot: Slot) -> None:
        self.assignment, self.slot = assignment, slot
        if not slot.device:
            self.release_claim()
        self._held.enter_context(temporary_environment(assignment.plan(slot).env))

    def _claim_among(
        self, devices: Sequence[Device], assignment: DeviceAssignment
    ) -> Claim:
        from dask_gpusetup.hardware.claims import claim  # Linux only

        if self._claim:
            # If it let go first, a worker that is starting could take the GPU.
            self._claim.divide(assignment.workers_per_gpu)
        else:
            self._claim = claim(devices, assignment.workers_per_gpu, claims_directory())
        return self._claim

    def _choose(self, assignment: DeviceAssignment, staying: bool) -> Slot:
        if assignment.devices == ():
            return Slot()
        host = inventory.read_host()
        devices = self._candidates(assignment, host, staying)
        if not devices:
            check_gpu_not_required(assignment, host)
            if not staying and self._given is None:
                logger.warning("This is a CPU worker: %s", inventory.why_hidden(host))
            return Slot()

        choices = _started_first(devices)
        if self.slot.device:
            if self.slot.device not in devices:
                raise self._cannot_move()
            choices = [self.slot.device]
        elif self._given:
            choices = devices[:1]
        claim = self._claim_among(choices, assignment)
        if claim.overcommits and not _may_share(assignment, choices, claim.device):
            return Slot()
        by_uuid = inventory.needs_uuids(host)
        return make_slot(assignment, devices, claim.device, claim.index, by_uuid)

    def _candidates(
        self, assignment: DeviceAssignment, host: Host, staying: bool
    ) -> list[Device]:
        if self._given is None or (staying and assignment.devices is not None):
            devices, problems = candidates(assignment, host)
            for problem in problems:
                logger.warning("%s", problem)
            return devices
        known = {bare_uuid(device.uuid): device for device in host.devices}
        uuids = [bare_uuid(uuid) for uuid in self._given]
        if uuids and uuids[0] not in known:
            raise SetupError(
                f"the worker was given {self._given[0]}, which this host does not have",
                "List slots on the worker's own host, or give the worker none",
            )
        return [known[uuid] for uuid in uuids if uuid in known]


def _started_first(devices: list[Device]) -> list[Device]:
    """Among equally free GPUs, the one that CUDA has started on comes first."""
    first = (driver.started_on() or [])[:1]
    return sorted(devices, key=lambda device: bare_uuid(device.uuid) not in first)


def _may_share(
    assignment: DeviceAssignment, choices: Sequence[Device], device: Device
) -> bool:
    full = (
        f"every slot is claimed ({assignment.workers_per_gpu} on each of "
        f"{len(choices)} GPUs)"
    )
    fix = "Start fewer workers, or divide each GPU with --workers-per-gpu"
    if assignment.when_full == "error":
        raise SetupError(full, fix)
    if assignment.when_full == "cpu":
        logger.info("This is a CPU worker: %s", full)
        return False
    logger.warning("This worker shares %s, since %s. %s.", device, full, fix)
    return True


def _check_not_too_late(assignment: DeviceAssignment, slot: Slot, fix: str) -> None:
    started = driver.started_on()
    if not started:
        return
    if slot.device is None or bare_uuid(slot.device.uuid) != started[0]:
        raise SetupError(
            f"CUDA has already started on {inventory.current_device()}, "
            f"but this worker is to have {slot.device or 'no GPU'}",
            fix,
        )
    if assignment.hide_peers and len(started) > 1:
        raise SetupError(
            f"CUDA has already started with {len(started)} GPUs in view", fix
        )
