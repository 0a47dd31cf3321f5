"""Turn Dask's ``setup`` and ``teardown`` calls into changes of a worker's pieces.

A plugin that fails stops a starting worker. A running worker withdraws it instead.
"""

from __future__ import annotations

import asyncio
import functools
import operator
from collections.abc import Awaitable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

from distributed import Worker, WorkerPlugin
from distributed.core import Status

from dask_gpusetup.compat import plugins as dask_plugins
from dask_gpusetup.compat.remote import FunctionSource
from dask_gpusetup.compat.resources import announce, why_cannot_announce
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.model.piece import BasePiece
from dask_gpusetup.model.slot_request import SlotsFull
from dask_gpusetup.runtime.exit_status import fail_command
from dask_gpusetup.runtime.slot_queue import has_waiters, keep_for_replacement
from dask_gpusetup.runtime.worker_runtime import WorkerRuntime
from dask_gpusetup.version import after_version_check

if TYPE_CHECKING:
    from dask_gpusetup.runtime.waiting import Wait


class PiecePlugin(WorkerPlugin):
    """The base of `Piece` and `GPUSetup`: a worker plugin that stands for pieces.

    It has no ``name``, so each registration gets its own. Under a shared one Dask would
    forget the old registration before the new one was known to work.
    """

    def _pieces(self) -> tuple[BasePiece, ...]:
        raise NotImplementedError

    def setup(self, worker: Worker) -> Awaitable[None]:
        """Apply the pieces. Dask calls this, so a piece overrides `apply` instead."""
        return PluginStack.of(worker).add(self)

    def teardown(self, worker: Worker) -> Awaitable[None]:
        """Undo the pieces. Dask calls this, so a piece returns an ``undo`` instead."""
        return PluginStack.of(worker).remove(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(protocol)
        return _AfterVersionCheck(reduced[0]), *reduced[1:]


class _AfterVersionCheck:
    """Unpickles as ``function``, with a check before any class is imported."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (FunctionSource(after_version_check), self._function)


class PieceGroup(PiecePlugin):
    """Several pieces as one plugin. It passes Dask's ``transition`` calls to them."""

    @functools.cached_property
    def _listeners(self) -> list[WorkerPlugin]:
        plugins = (p for p in self._pieces() if isinstance(p, WorkerPlugin))
        return [p for p in plugins if type(p).transition is not WorkerPlugin.transition]

    def transition(self, *args: Any, **kwargs: Any) -> None:
        for piece in self._listeners:
            piece.transition(*args, **kwargs)


class PieceList(PieceGroup):
    """A plain list of pieces as one plugin."""

    def __init__(self, pieces: Iterable[BasePiece]) -> None:
        self.pieces = tuple(pieces)

    def _pieces(self) -> tuple[BasePiece, ...]:
        return self.pieces


class _Reinstated(PieceList):
    """A plugin's pieces, registered again after a worker refused its replacement."""

    def __init__(self, pieces: Iterable[BasePiece], newer: Iterable[str]) -> None:
        super().__init__(pieces)
        #: The names that were registered after the original, and still override it.
        self.newer = tuple(newer)


class PluginStack:
    """The plugins that a worker has accepted, by name, the oldest first.

    For each kind of piece the newest one counts. When that is unregistered, the one
    before it counts again.
    """

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._worker = runtime.worker
        self._accepted: dict[str, PiecePlugin] = {}
        self._arriving: dict[str, PiecePlugin] = {}
        #: The plugins whose pieces are not applied, since the worker waits for a slot.
        self._pending: dict[str, PiecePlugin] = {}
        self._wait: Wait | None = None
        self._lock = asyncio.Lock()
        self._removals: set[asyncio.Task[None]] = set()

    @classmethod
    def of(cls, worker: Worker) -> PluginStack:
        runtime = WorkerRuntime.of(worker)
        stack: PluginStack = runtime.plugins or cls(runtime)
        runtime.plugins = stack
        return stack

    def add(self, plugin: PiecePlugin) -> Awaitable[None]:
        names = [name for name, p in self._worker.plugins.items() if p is plugin]
        name = names[-1] if names else repr(plugin)
        if dask_plugins.is_starting(self._worker):
            return self._add_at_start(name, plugin)
        return self._add_while_running(name, plugin)

    async def remove(self, plugin: PiecePlugin) -> None:
        if self._worker.status == Status.closing:
            # The runtime is closed next, and undoes every piece.
            await self._keep_gpus_through_restart()
            return
        if not dask_plugins.is_adding_plugin(self._worker):
            await self._remove_now(plugin)
            return
        # Dask tears a plugin down before it sets up one with the same name. Wait to
        # see that one, which may be equal, or be refused.
        removal = asyncio.create_task(self._remove_unless_replaced(plugin))
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def _keep_gpus_through_restart(self) -> None:
        worker, slot = self._worker, self._runtime.slot
        if worker.nanny and slot and has_waiters(slot.devices):
            nanny = worker.rpc(str(worker.nanny))
            # A nanny that is itself closing does not answer.
            await keep_for_replacement(nanny.run, slot.devices, 1)

    async def _add_at_start(self, name: str, plugin: PiecePlugin) -> None:
        # Dask calls `setup` of a starting worker's plugins concurrently. Collect them
        # into one update, so that pieces run in stage order, and superseded ones not at
        # all.
        self._arriving[name] = plugin
        await asyncio.sleep(0)
        arrivals, self._arriving = self._arriving, {}
        try:
            async with self._lock:
                await self._update(arrivals)
        except Exception as error:
            fail_command(error)
            if dask_plugins.has_joined(self._worker):
                await dask_plugins.abandon_start(
                    self._worker, error, self._runtime.on_close
                )
            raise

    async def _add_while_running(self, name: str, plugin: PiecePlugin) -> None:
        old, newer = None, []
        try:
            async with self._lock:
                known = self._accepted | self._pending
                if old := known.get(name):
                    names = list(known)
                    newer = names[names.index(name) + 1 :]
                await self._update({name: plugin})
        except Exception:
            # Do this outside the lock: the scheduler sends a withdrawal here too.
            if isinstance(plugin, _Reinstated):
                # To withdraw this too would send both plugins back and forth for ever.
                self._accepted[name] = plugin
            else:
                predecessor = _Reinstated(old._pieces(), newer) if old else None
                await dask_plugins.withdraw_plugin(self._worker, name, predecessor)
            self._restart_if_damaged()
            raise
        if newer and not isinstance(plugin, _Reinstated):
            await dask_plugins.make_newest_plugin(self._worker, name)

    async def _remove_unless_replaced(self, plugin: PiecePlugin) -> None:
        try:
            await self._remove_now(plugin)
        except SetupError as error:  # Nobody awaits this task.
            logger.error("%s", error)

    async def _remove_now(self, plugin: PiecePlugin) -> None:
        async with self._lock:
            # A name that Dask has given to another of our plugins is left to that one.
            names = [
                name
                for name, accepted in (self._accepted | self._pending).items()
                if accepted is plugin
                and not isinstance(self._worker.plugins.get(name), PiecePlugin)
            ]
            try:
                await self._update(dict.fromkeys(names))
            except SetupError as error:
                raise SetupError(
                    f"it is unregistered, but cannot be undone here: {error.cause}",
                    "Restart the workers, or release that and register a replacement",
                    repr(plugin),
                ) from error
            finally:
                # Dask has forgotten the plugin even if its pieces have to stay.
                for name in names:
                    self._accepted.pop(name, None)
                    self._pending.pop(name, None)
                self._restart_if_damaged()
                # Dask lists a plugin before its `setup`, so arriving ones count too.
                plugins = self._worker.plugins.values()
                is_last = not any(isinstance(each, PiecePlugin) for each in plugins)
                # Keep the runtime during a wait for a slot, which must still let the
                # worker take tasks again.
                if is_last and (self._wait is None or self._wait.is_over):
                    self._runtime.leave_if_unused()

    async def _update(self, updates: Mapping[str, PiecePlugin | None]) -> None:
        """Accept plugins by name, ``None`` to drop one, now or once a slot is free.

        Call it with the lock held. If it raises, the worker has what it had.
        """
        if not updates:
            return
        has_joined = dask_plugins.has_joined(self._worker)
        refusal = await why_cannot_announce(self._worker) if has_joined else None
        earlier = {n: p for n, p in self._pending.items() if n not in updates}
        updates = {**earlier, **updates}
        try:
            await self._accept(updates, refusal)
        except SlotsFull as full:
            from dask_gpusetup.runtime.waiting import Wait, check_can_wait, check_plans

            if refusal:
                raise refusal from None
            check_can_wait(self._runtime, full)
            plugins, pieces = _merged(self._accepted, updates)
            await asyncio.to_thread(check_plans, list(filter(None, pieces.values())))
            self._pending = plugins
            if self._wait is None or self._wait.is_over:
                self._wait = Wait(self._runtime, self._try_again, full)

    async def _try_again(self) -> None:
        async with self._lock:
            await self._accept(self._pending)

    async def _accept(
        self,
        updates: Mapping[str, PiecePlugin | None],
        refusal: SetupError | None = None,
    ) -> None:
        """Apply the pieces, and tell the scheduler unless there is a ``refusal``."""
        runtime, has_joined = self._runtime, dask_plugins.has_joined(self._worker)
        accepted, changes = _merged(self._accepted, updates)
        before = {name: runtime.active.pieces.get(name) for name in changes}
        if await runtime.change(changes, refusal):
            try:
                if has_joined and not refusal:
                    await announce(self._worker)
            except Exception:
                try:
                    await runtime.change(before)
                except SetupError as error:
                    runtime.damage = error
                raise
            self._log_set_up()
        self._accepted, self._pending = accepted, {}

    def _restart_if_damaged(self) -> None:
        if damage := self._runtime.damage:
            self._worker.loop.add_callback(
                self._runtime.departure.leave,
                f"it cannot get its set-up back: {damage.cause}",
                None if self._worker.nanny else damage,
            )

    def _log_set_up(self) -> None:
        slot = self._runtime.slot
        devices = slot.devices if slot else ()
        logger.info(
            "Worker %s has %s, with %s",
            self._worker.name,
            " and ".join(f"{d}, {d.name}" for d in devices) or "no GPU",
            ", ".join(map(repr, self._runtime.active.pieces.values())) or "no set-up",
        )


def _merged(
    accepted: Mapping[str, PiecePlugin], updates: Mapping[str, PiecePlugin | None]
) -> tuple[dict[str, PiecePlugin], dict[str, BasePiece | None]]:
    """The plugins after ``updates``, and the piece for each section that they touch."""
    replaced = [plugin for name, plugin in accepted.items() if name in updates]
    added = {name: plugin for name, plugin in updates.items() if plugin is not None}
    plugins = {n: plugin for n, plugin in accepted.items() if n not in updates} | added
    order = list(plugins)
    for name, plugin in plugins.items():
        if isinstance(plugin, _Reinstated):
            place = min(order.index(n) for n in (name, *plugin.newer) if n in plugins)
            order.remove(name)
            order.insert(place, name)
    newest = {p.section: p for name in order for p in plugins[name]._pieces()}
    touched = (p for plugin in (*replaced, *added.values()) for p in plugin._pieces())
    return (
        {name: plugins[name] for name in order},
        {piece.section: newest.get(piece.section) for piece in touched},
    )
