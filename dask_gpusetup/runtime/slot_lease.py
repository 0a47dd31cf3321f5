"""Choose a worker's slot, its GPUs or its part of one, and hold the claim on it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from dask_gpusetup.errors import SetupError
from dask_gpusetup.hardware import inventory
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.cuda.links import read_topology
from dask_gpusetup.hardware.cuda.nvml import REPAIR_DRIVER
from dask_gpusetup.hardware.cuda.occupancy import Occupancy, read_occupancy
from dask_gpusetup.hardware.device import Device, Host, bare_uuid
from dask_gpusetup.hardware.topology import Topology
from dask_gpusetup.model.choice import Ties, choose
from dask_gpusetup.model.piece import attribute_errors_to
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import (
    SlotRequest,
    candidates,
    check_gpu_not_required,
    make_slot,
    names_devices,
    whole_gpus,
    why_no_gpu,
    without_faulty,
)
from dask_gpusetup.runtime.when_full import Warn, may_share, warnings_unless_waiting

if TYPE_CHECKING:
    from dask_gpusetup.hardware.claims import Claim, Load


#: The UUIDs of the GPUs that a restarted worker had, and takes again if it can.
PREVIOUS_GPU = "GPUSETUP_PREVIOUS_GPU"
_CHOOSE_EARLIER = (
    "Choose the GPU earlier, with --preload dask_gpusetup, --preload-nanny "
    "dask_gpusetup or setup.nanny_plugin(), or move the import that starts CUDA into a "
    "task or --pre-import (`dask gpusetup doctor --script` finds it)"
)
_MOVE_IMPORT = (
    "Each worker imports your script again, so move the line that starts CUDA, such as "
    "`from numba import cuda`, from its top into the functions that need it "
    "(`dask gpusetup doctor --script` finds the line)"
)
_START_ANEW = "Start new workers with this assignment"

MayTake = Callable[[Device], bool]
#: The claims that a launcher has made for this process, until a lease takes them.
handed_down: list[Claim] = []
# Cached, since a worker that waits for a slot asks at every poll.
_topology_of = lru_cache(1)(read_topology)


class SlotLease:
    """Holds one slot. The share of the GPU can change later, but the GPU cannot.

    A lease only chooses and claims. It changes nothing else in the process, so a slot
    can be given back if the pieces cannot work with it.

    ``given`` lists the UUIDs of a slot that has been chosen already, by a launcher or
    by code that has started to use a GPU. The worker's own come first.
    ``can_rebind`` says that the worker can still leave the GPU that CUDA started on.
    """

    def __init__(
        self,
        given: Sequence[str] | None = None,
        can_rebind: bool = False,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        #: None until the first `acquire`.
        self.request: SlotRequest | None = None
        self.slot = Slot()
        self._given = given
        self._can_rebind = can_rebind
        self.claims: list[Claim] = []
        # Read once, with the claim, so that the GPUs that the worker sees never change.
        self._faulty: set[Device] = set()
        self._first_request = SlotRequest()
        # The slot overwrites CUDA_VISIBLE_DEVICES. Later requests refer to the old one.
        self._inherited = dict(environ)

    def acquire(
        self,
        request: SlotRequest,
        may_take: MayTake = lambda device: True,
        has_waited: bool = False,
    ) -> Slot:
        """Hold a slot that meets ``request``, or raise and keep the present one.

        Only GPUs that it ``may_take`` are newly claimed. This may wait for NVML and for
        other processes, so keep it off a running worker's event loop.
        """
        with ExitStack() as on_error:
            on_error.callback(self.restore, self.request, self.slot)
            # The default request is no piece, so there is none to name in an error.
            is_default = type(request) is SlotRequest
            with nullcontext() if is_default else attribute_errors_to(request):
                with warnings_unless_waiting() as warn:
                    slot = self._choose(request, warn, may_take, has_waited)
                if self.request and slot.devices != self.slot.devices:
                    raise self._cannot_move()
            on_error.pop_all()
        self.request, self.slot = request, slot
        _take_handed_down([])
        if not slot.device:
            self.release()
        return slot

    def restore(self, request: SlotRequest | None, slot: Slot) -> None:
        """Go back to an earlier value of `request` and `slot`."""
        self.request, self.slot = request, slot
        for held in self.claims if slot.device else ():
            held.divide(slot.workers_per_gpu)
        if not slot.device:
            self.release()

    def check_in_time(self, is_new: bool, before_worker: bool = False) -> None:
        """Refuse the slot if the driver has started on another GPU, or on too many."""
        started, device = driver.started_on(), self.slot.device
        if not started or not self.request:
            return
        fix = _CHOOSE_EARLIER if is_new else _START_ANEW
        fix = _MOVE_IMPORT if before_worker else fix  # No preload is that early.
        piece = None if type(self.request) is SlotRequest else repr(self.request)
        own = [bare_uuid(each.uuid) for each in self.slot.devices]
        if len(own) > 1 and (driver.own_ordinal() or own != started[: len(own)]):
            raise SetupError(
                f"CUDA has already started with the GPUs in another order, so "
                f"{_listed(self.slot)} cannot become devices 0 to {len(own) - 1}",
                fix,
                piece,
            )
        if device is None or bare_uuid(device.uuid) != started[0]:
            raise SetupError(
                f"CUDA has already started on {inventory.current_device()}, "
                f"but this worker is to have {device or 'no GPU'}",
                fix,
                piece,
            )
        if self.request.hide_peers and len(started) > len(own):
            raise SetupError(
                f"CUDA has already started with {len(started)} GPUs in view", fix, piece
            )

    def refresh(self) -> None:
        for held in self.claims:
            held.refresh()

    def release(self) -> None:
        while self.claims:
            self.claims.pop().release()

    def _cannot_move(self) -> SetupError:
        return SetupError(
            f"this worker has {_listed(self.slot)}, "
            "and cannot change GPUs while it runs",
            _START_ANEW,
        )

    def _choose(
        self, request: SlotRequest, warn: Warn, may_take: MayTake, has_waited: bool
    ) -> Slot:
        if request.devices == ():
            return Slot()
        host = inventory.read_host()
        devices = self._candidates(request, host, warn)
        if not devices:
            if self._given is None:
                why_none = why_no_gpu(request, host, self._inherited)
            else:  # the request's `devices` were for the launcher to read
                why_none = inventory.why_hidden(host, self._inherited)
            if has_waited:
                cause = f"the GPUs that this worker waited for are gone: {why_none}"
                raise SetupError(cause, REPAIR_DRIVER)
            # A launcher gives no GPU to the workers for which it has no slot left.
            if not (self._given == [] and request.when_full == "cpu"):
                check_gpu_not_required(request, why_none)
            if not self.request and self._given is None:
                warn(f"This is a CPU worker: {why_none}")
            return Slot()

        count = request.gpus_per_worker
        if self.slot.device and self.claims:
            choices = list(self.slot.devices)
            if count != len(choices) or not set(choices) <= set(devices):
                raise self._cannot_move()
            # If it let go first, a worker that is starting could take the GPU.
            self.claims[0].divide(request.workers_per_gpu)
        else:
            for device in devices[:count] if self._given else ():
                without_faulty([device])  # The worker may have no other.
            self._faulty = set(devices).difference(without_faulty(devices, warn))
            choices = [device for device in devices if device not in self._faulty]
            choices = choices[:count] if self._given else choices
            if count > 1:
                choices = whole_gpus(request, choices)
            if inherited := _take_handed_down(choices):
                inherited[0].divide(request.workers_per_gpu)
            self.claims = inherited or self._claim(request, choices, may_take)
        if not self.claims or self.claims[0].overcommits:
            shared = self.claims[0].device if self.claims else None
            if not may_share(request, choices, shared):
                return Slot()
        by_uuid = inventory.needs_uuids(host, self._inherited)
        devices = [device for device in devices if device not in self._faulty]
        own = [held.device for held in self.claims]
        index = self.claims[0].index
        return make_slot(request, devices, own, index, by_uuid, self._inherited)

    def _claim(
        self, request: SlotRequest, devices: list[Device], may_take: MayTake
    ) -> list[Claim]:
        # Not at the top: it is for Linux, and a CPU worker may be elsewhere.
        from dask_gpusetup.hardware.claims import claim, claims_directory

        known = {bare_uuid(device.uuid): device for device in devices}
        previous = map(bare_uuid, self._inherited.get(PREVIOUS_GPU, "").split(","))
        started = (driver.started_on() or [])[: request.gpus_per_worker]
        ties = Ties(
            [known[uuid] for uuid in previous if uuid in known and not self._given],
            [known[uuid] for uuid in started if uuid in known],
            self._can_rebind,
        )
        has_choice, is_set = len(devices) > 1, request.gpus_per_worker > 1
        idle = dict.fromkeys(devices, Occupancy())
        occupancy = cache(lambda: read_occupancy(devices) if has_choice else idle)

        def best(loads: dict[Device, Load]) -> Sequence[Device]:
            if request.when_full != "share" and all(x.is_full for x in loads.values()):
                return ()  # Skip NVML here, since waiting workers poll this.
            topology = _topology_of(tuple(devices)) if is_set else Topology(devices)
            return choose(request, loads, occupancy(), topology, ties)

        allowed = list(filter(may_take, devices))
        return claim(allowed, request.workers_per_gpu, claims_directory(), best)

    def wanted(self, request: SlotRequest) -> list[Device]:
        """The GPUs among which `acquire` chooses."""
        found = self._candidates(request, inventory.read_host(), lambda warning: None)
        return found[: request.gpus_per_worker] if self._given else found

    def _candidates(self, request: SlotRequest, host: Host, warn: Warn) -> list[Device]:
        if self._given is None or self._names_other_devices(request):
            devices, problems = candidates(request, host, self._inherited)
            for problem in problems:
                warn(problem)
            return devices
        known = {bare_uuid(device.uuid): device for device in host.devices}
        uuids = [bare_uuid(uuid) for uuid in self._given]
        for given in self._given[: request.gpus_per_worker]:
            if bare_uuid(given) not in known:
                raise SetupError(
                    f"the worker was given {given}, which this host does not have",
                    "List slots on the worker's own host, or give the worker none",
                )
        return [known[uuid] for uuid in uuids if uuid in known]

    def _names_other_devices(self, request: SlotRequest) -> bool:
        # The launcher has already resolved the first request's `devices`, against its
        # own CUDA_VISIBLE_DEVICES. Resolve them here only if a later request differs.
        if self.request is None:
            self._first_request = request
        first = self._first_request
        is_same = (request.devices, request.exclude) == (first.devices, first.exclude)
        return names_devices(request) and not is_same


def _take_handed_down(devices: Sequence[Device]) -> list[Claim]:
    """Return the launcher's claims if they are on these devices, or revoke them."""
    claims, handed_down[:] = handed_down[:], []
    if [held.device.uuid for held in claims] == [device.uuid for device in devices]:
        return claims
    for held in claims:
        held.revoke()
    return []


def _listed(slot: Slot) -> str:
    return " and ".join(map(str, slot.devices)) or "no GPU"
