"""Turn Dask's plugin calls into changes to a worker's record, failing closed."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping

from distributed import Worker
from distributed.core import Status

from dask_gpusetup._dask_private.plugins import (
    abandon_start,
    has_joined,
    is_replacing_plugin,
    is_starting,
    withdraw_plugin,
)
from dask_gpusetup._dask_private.resources import announce
from dask_gpusetup._dask_private.scheduling.install import watch_from
from dask_gpusetup._errors import logger
from dask_gpusetup.pieces._last_word import end_command_with
from dask_gpusetup.pieces._piece import Piece, PiecePlugin
from dask_gpusetup.pieces._record import Record

_EXTENSION = "gpusetup-registrations"


class Registrations:
    """The plugins that a worker has accepted, by name, the oldest first.

    For each kind of piece the newest one counts. When that is unregistered, the one
    before it counts again.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._accepted: dict[str, PiecePlugin] = {}
        self._arriving: dict[str, PiecePlugin] = {}

    @classmethod
    def of(cls, worker: Worker) -> Registrations:
        found: Registrations = worker.extensions.setdefault(_EXTENSION, cls(worker))
        return found

    def add(self, plugin: PiecePlugin) -> Awaitable[None]:
        watch_from(self._worker)
        names = [name for name, p in self._worker.plugins.items() if p is plugin]
        name = names[-1] if names else repr(plugin)
        if is_starting(self._worker):
            return self._add_at_start(name, plugin)
        return self._add_while_running(name, plugin)

    async def _add_at_start(self, name: str, plugin: PiecePlugin) -> None:
        # Dask sets a starting worker's plugins up side by side. Taken together, they
        # run in the right order, and those that were superseded do not run at all.
        self._arriving[name] = plugin
        await asyncio.sleep(0)
        arrivals, self._arriving = self._arriving, {}
        try:
            if self._settle(arrivals):
                await self._announce()
        except Exception as error:
            end_command_with(error)
            if has_joined(self._worker):
                await abandon_start(self._worker, error)
            raise

    async def _add_while_running(self, name: str, plugin: PiecePlugin) -> None:
        predecessor = self._accepted.get(name)
        try:
            changed = self._settle({name: plugin})
        except Exception:
            if plugin != predecessor:
                await withdraw_plugin(self._worker, name, predecessor)
            raise
        if changed:
            await self._announce()

    async def remove(self, plugin: PiecePlugin) -> None:
        # A closing worker closes the record, and a successor settles what it replaces.
        if self._worker.status == Status.closing or is_replacing_plugin():
            return
        gone = {name: None for name, p in self._accepted.items() if p is plugin}
        try:
            if self._settle(gone):
                await self._announce()
        finally:
            for name in gone:
                self._accepted.pop(name, None)

    def _settle(self, updates: Mapping[str, PiecePlugin | None]) -> bool:
        """Accept plugins by name, ``None`` to drop one. Whether the record changed."""
        replaced = [p for name, p in self._accepted.items() if name in updates]
        added = {name: p for name, p in updates.items() if p is not None}
        kept = {name: p for name, p in self._accepted.items() if name not in updates}
        newest: dict[str, Piece] = {
            piece.section: piece
            for plugin in (kept | added).values()
            for piece in plugin._pieces()
        }
        changed = Record.of(self._worker).change(
            {
                piece.section: newest.get(piece.section)
                for plugin in (*replaced, *added.values())
                for piece in plugin._pieces()
            }
        )
        self._accepted = kept | added
        return changed

    async def _announce(self) -> None:
        record = Record.of(self._worker)
        device = record.seat.slot.device if record.seat else None
        logger.info(
            "Worker %s has %s, with %s",
            self._worker.name,
            f"{device}, {device.name}" if device else "no GPU",
            ", ".join(map(repr, record.pieces.values())) or "no set-up",
        )
        if has_joined(self._worker):
            await announce(self._worker)
