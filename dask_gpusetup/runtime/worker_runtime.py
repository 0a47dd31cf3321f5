"""The set-up of one worker: its slot, its pieces, and the environment they ask for."""

from __future__ import annotations

import asyncio
import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

from distributed import Worker

from dask_gpusetup.compat.monitor import refresh_gpu_monitor
from dask_gpusetup.compat.plugins import has_joined
from dask_gpusetup.compat.resources import set_resources
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.hardware.cuda import driver
from dask_gpusetup.hardware.device import bare_uuid
from dask_gpusetup.hooks import call_hook
from dask_gpusetup.model.piece import (
    BasePiece,
    in_order,
    is_inactive,
    plan_for,
)
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import SlotRequest
from dask_gpusetup.runtime import leasing, rebind_device
from dask_gpusetup.runtime.active_pieces import (
    ActivePieces,
    Step,
    must_precede_driver,
    waits_for_gpu,
)
from dask_gpusetup.runtime.environment import Environment
from dask_gpusetup.runtime.exit_status import is_worker_command
from dask_gpusetup.runtime.gate import Gate
from dask_gpusetup.runtime.job_end import leave_before_job_ends
from dask_gpusetup.runtime.periodic import periodically
from dask_gpusetup.runtime.replies import reply_hooks
from dask_gpusetup.runtime.slot_lease import SlotLease
from dask_gpusetup.runtime.slot_queue import QueuePlace

if TYPE_CHECKING:
    from dask_gpusetup.runtime.departure import Departure
    from dask_gpusetup.runtime.device_memory import DeviceMemories, DeviceMemory
    from dask_gpusetup.runtime.gpu_watch import GPUWatch

_EXTENSION = "gpusetup"
_CLAIM_REFRESH_SECONDS = 1


class WorkerRuntime:
    """The one owner of a worker's set-up, whichever route the pieces come by.

    It is a worker extension. Its methods are called on the worker's event loop, and
    only one `change` may be under way at a time.
    """

    def __init__(
        self,
        worker: Worker,
        lease: SlotLease | None = None,
        environment: Environment | None = None,
    ) -> None:
        self.worker = worker
        self.lease = lease
        self.queue_place = QueuePlace()
        self.gate = Gate(worker)
        self.replies = reply_hooks(worker)
        #: Any thread may call this after a GPU error. It says whether the worker will
        #: close because of it, so that other workers will redo its tasks and results.
        self.is_doomed: Callable[[], bool] = lambda: False
        self.active = ActivePieces(worker)
        #: The worker's `PluginStack`, once a plugin has arrived.
        self.plugins: Any = None
        #: Closed with the worker, whose process may live on.
        self.on_close = ExitStack()
        #: The error that kept a failed `change` from being rolled back.
        self.damage: SetupError | None = None
        #: The pieces that the worker was built for, until its first change.
        self.early_pieces: tuple[BasePiece, ...] = ()
        #: Whether the process is there only for the worker.
        self.ends_process = bool(worker.nanny) or is_worker_command()
        self._environment = environment or Environment()
        self._children: ModuleType | None = None
        self._tags: set[str] = set()
        self._is_closed = False
        self.needs_scheduler_plugin = False
        worker.extensions[_EXTENSION] = self
        self.on_close.enter_context(
            periodically(worker, "claim", self._refresh_claim, _CLAIM_REFRESH_SECONDS)
        )
        leave_before_job_ends(worker, self.on_close)
        self._call_hook("worker_set_up")

    @classmethod
    def find(cls, worker: Worker) -> WorkerRuntime | None:
        found: WorkerRuntime | None = worker.extensions.get(_EXTENSION)
        return found

    @classmethod
    def of(cls, worker: Worker) -> WorkerRuntime:
        return cls.find(worker) or cls(worker)

    @property
    def slot(self) -> Slot | None:
        return self.lease.slot if self.lease else None

    # These parts are imported late, so that a piece loads only what it uses.
    @cached_property
    def departure(self) -> Departure:
        from dask_gpusetup.runtime.departure import Departure

        return Departure(self.worker, self.replies)

    @cached_property
    def watch(self) -> GPUWatch:
        from dask_gpusetup.runtime.gpu_watch import GPUWatch

        return GPUWatch(self.worker, self.gate, self.departure)

    @cached_property
    def memories(self) -> DeviceMemories:
        """The budget of each GPU."""
        from dask_gpusetup.runtime.device_memory import DeviceMemories

        # Two threads may be the first to ask, and must get the same.
        found: DeviceMemories = vars(self).setdefault("memories", DeviceMemories())
        return found

    @property
    def memory(self) -> DeviceMemory:
        """The budget of the worker's first GPU."""
        return self.memories[driver.own_ordinal()]

    async def change(
        self,
        changes: Mapping[str, BasePiece | None],
        why_tags_are_fixed: SetupError | None = None,
    ) -> bool:
        """Set pieces by section, ``None`` for none. Return True if anything changed.

        A slot is claimed and every piece is planned and checked before anything is
        undone or applied. If this raises, the worker is as it was, unless `damage` is
        set. One thing cannot be taken back: a worker stays on a GPU that a piece has
        started the driver on.

        With ``why_tags_are_fixed``, a change of the worker's resources is refused.
        """
        merged = {**self.active.pieces, **changes}
        wanted = {section: p for section, p in merged.items() if p is not None}
        if wanted == self.active.pieces and not self.early_pieces:
            return False
        pieces = in_order(wanted.values())
        is_first, lease = self.lease is None, self.lease
        if lease is None and any(piece.uses_slot for piece in pieces):
            lease = leasing.new_lease(self.worker, pieces)
        with ExitStack() as on_error:
            present = self.active.pieces.values()
            request = lease and leasing.request_for(pieces, present, lease)
            if lease and request and request != lease.request:
                earlier = lease.request, lease.slot, leasing.driver_state()
                await asyncio.to_thread(self.queue_place.acquire, lease, request)
                on_error.callback(self._give_back, lease, *earlier)
            slot = lease.slot if lease else Slot()
            steps = [Step(piece, slot, plan_for(piece, slot)) for piece in pieces]
            for step in self.active.missing(steps):
                if not is_inactive(step.piece, step.slot):
                    await step.piece._wait_until_ready(self.worker, step.slot)
            self._check_open()
            tags, resources = self._resources(steps)
            if why_tags_are_fixed and resources != self.worker.state.total_resources:
                raise why_tags_are_fixed
            self.active.check_can_become(steps)
            # While a piece waits in a thread, no task may start on half a set-up.
            may_wait = lease and has_joined(self.worker)
            with self.gate.holding() if may_wait else nullcontext():
                if lease:
                    await self._take(lease, is_first, steps, on_error)
                else:
                    await self._act(None, steps, on_error)
            set_resources(self.worker, resources)
            on_error.pop_all()
        self._tags, self.early_pieces = tags, ()
        self._release_slot_if_unused()
        if self.slot:
            refresh_gpu_monitor(self.worker, bool(self.slot.device))
        self._call_hook("pieces_changed")
        needs_plugin = any(piece._needs_scheduler_plugin for piece in pieces)
        if needs_plugin != self.needs_scheduler_plugin:
            self.needs_scheduler_plugin = needs_plugin
            self._call_hook("scheduler_plugin_needed")
        return True

    def apply_before_driver(self, steps: Sequence[Step]) -> None:
        """Apply the steps that cannot wait until the worker has started to listen."""
        self.early_pieces = tuple(step.piece for step in steps)
        early = list(filter(must_precede_driver, steps))
        self.active.check_can_become(early)
        for step in early:
            self.active.apply(step)

    def describe(self) -> dict[str, Any]:
        """The slot and the pieces, as plain data."""
        slot = leasing.describe_slot(self.slot) if self.slot else None
        return {"slot": slot, "pieces": self.active.describe()}

    def close(self) -> None:
        """Called by the closing worker."""
        self._is_closed = True
        self.active.undo_what_can_be()
        self.on_close.close()
        if self._children:
            self._children.end_at_exit()
        self.queue_place.leave()
        if self.lease and self.ends_process and driver.started_on():
            # The context and its memory last until the process ends, so the claim must
            # too. This reference keeps even Python's shutdown from closing its file.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.lease))
        elif self.lease:
            self.lease.release()
        self._environment.set(self.slot if driver.started_on() else None, [])

    def leave_if_unused(self) -> None:
        """Remove this extension if it has no piece, slot or ``get_data`` hook left."""
        is_used = self.active.applied or self.lease or self.replies.inner_first
        if not is_used and self.find(self.worker) is self:
            self.close()
            del self.worker.extensions[_EXTENSION]

    def _call_hook(self, name: str) -> None:
        try:
            call_hook(name, self)
        except Exception:
            # Do not raise: a worker that joins later would run on without its set-up.
            logger.exception("The worker goes on without some diagnostics")

    def _resources(self, steps: Sequence[Step]) -> tuple[set[str], dict[str, float]]:
        """The names that pieces add, and all resources. The user's own values win."""
        present = self.worker.state.total_resources
        users_own = {k: v for k, v in present.items() if k not in self._tags}
        planned = {k: v for step in steps for k, v in step.plan.resources.items()}
        return planned.keys() - users_own.keys(), planned | users_own

    async def _take(
        self, lease: SlotLease, is_first: bool, steps: list[Step], on_error: ExitStack
    ) -> None:
        """Put the process on the lease's GPUs, and apply the steps there."""
        device = lease.slot.device
        rebinds = (
            is_first
            and len(lease.slot.devices) == 1
            and not (lease.request and lease.request.hide_peers)
            and rebind_device.needs_rebinding(device)
            and rebind_device.can_rebind(self.worker)
        )
        if device and rebinds:
            undo = await asyncio.to_thread(driver.move_to, bare_uuid(device.uuid))
            on_error.callback(undo)
            driver.bind_thread()
        lease.check_in_time(is_first)
        driver.set_own_count(len(lease.slot.devices))
        if device and self.ends_process:
            from dask_gpusetup.runtime import children  # It needs Unix.

            self._children = children
            await asyncio.to_thread(children.own)
        await self._act(lease.slot, steps, on_error)
        if device and rebinds:
            threads = rebind_device.binding_threads(self.worker, self.gate, device)
            self.on_close.enter_context(threads)
        self.lease = lease

    async def _act(
        self, slot: Slot | None, steps: list[Step], on_error: ExitStack
    ) -> None:
        before = self.active.plans
        for old in self.active.stale(steps):
            self.active.undo(old)
            on_error.callback(self._put_back, old)
        # Callbacks run in reverse, so the old pieces get their environment back first.
        on_error.callback(self._environment.set, slot, before)
        self._environment.set(slot, [step.plan for step in steps])
        for step in self.active.missing(steps):
            if waits_for_gpu(step) and has_joined(self.worker):
                await self.active.apply_off_the_loop(step)
            else:
                self.active.apply(step)
            on_error.callback(self.active.undo, step)
            self._check_open()

    def _check_open(self) -> None:
        if self._is_closed:
            raise SetupError("the worker has closed", "Start another")

    def _give_back(
        self, lease: SlotLease, request: SlotRequest | None, slot: Slot, state: object
    ) -> None:
        """After a failed change, return ``lease`` to its earlier request and slot.

        It stays if a piece has started to use its GPU, since that cannot be undone.
        """
        device, first = lease.slot.device, (driver.started_on() or [""])[0]
        is_on_it = device is not None and bare_uuid(device.uuid) == first
        if request is None and is_on_it and leasing.driver_state() != state:
            self.lease = lease
        else:
            lease.restore(request, slot)
        if self._is_closed:
            lease.release()
        self._set_environment()

    def _put_back(self, step: Step) -> None:
        try:
            if not self._is_closed:
                self.active.apply(step)
        except SetupError as error:
            self.damage = error

    def _set_environment(self) -> None:
        driver.set_own_count(len(self.slot.devices) if self.slot else 1)
        self._environment.set(self.slot, self.active.plans)
        if self._children and not (self.slot and self.slot.device):
            self._children.disown()

    def _release_slot_if_unused(self) -> None:
        # Once the driver has started, the process is on that GPU whatever is undone.
        is_used = any(piece.uses_slot for piece in self.active.pieces.values())
        if self.lease and not is_used and not driver.started_on():
            self.lease.release()
            self.lease = None
            self._set_environment()

    def _refresh_claim(self) -> None:
        if self.lease:
            self.lease.refresh()
