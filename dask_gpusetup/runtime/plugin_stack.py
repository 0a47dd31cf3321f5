"""Turn Dask's plugin calls into changes to a worker's record, failing closed."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from distributed import Worker
from distributed.core import Status

from dask_gpusetup.compat.plugins import (
    abandon_start,
    has_joined,
    is_replacing_plugin,
    is_starting,
    make_newest_plugin,
    withdraw_plugin,
)
from dask_gpusetup.compat.resources import announce
from dask_gpusetup.errors import SetupError, logger
from dask_gpusetup.runtime.exit_status import end_command_with
from dask_gpusetup.runtime.plugin import Piece, PiecePlugin
from dask_gpusetup.runtime.worker_setup import Record
from dask_gpusetup.scheduling.install import watch_from

_EXTENSION = "gpusetup-registrations"


@dataclass(frozen=True)
class _Reinstated(PiecePlugin):
    """What a name stood for before a worker refused its replacement."""

    pieces: tuple[Piece, ...]
    #: The names that were registered after it, and so still count before it.
    newer: tuple[str, ...]

    def _pieces(self) -> tuple[Piece, ...]:
        return self.pieces


def _oldest_first(plugins: Mapping[str, PiecePlugin]) -> dict[str, PiecePlugin]:
    order = list(plugins)
    for name, plugin in plugins.items():
        if isinstance(plugin, _Reinstated):
            place = min(order.index(n) for n in (name, *plugin.newer) if n in plugins)
            order.remove(name)
            order.insert(place, name)
    return {name: plugins[name] for name in order}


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
        names = list(self._accepted)
        newer = tuple(names[names.index(name) + 1 :]) if name in names else ()
        try:
            changed = self._settle({name: plugin})
        except Exception:
            if isinstance(plugin, _Reinstated):
                # To withdraw this too would send both plugins back and forth for ever.
                self._accepted[name] = plugin
            elif old := self._accepted.get(name):
                reinstated = _Reinstated(old._pieces(), newer)
                await withdraw_plugin(self._worker, name, reinstated)
            else:
                await withdraw_plugin(self._worker, name, None)
            raise
        if newer and not isinstance(plugin, _Reinstated):
            await make_newest_plugin(self._worker, name)
        if changed:
            await self._announce()

    async def remove(self, plugin: PiecePlugin) -> None:
        # A closing worker closes the record, and a successor settles what it replaces.
        if self._worker.status == Status.closing or is_replacing_plugin(self._worker):
            return
        gone = {name: None for name, p in self._accepted.items() if p is plugin}
        try:
            changed = self._settle(gone)
        except SetupError as error:
            # The scheduler has forgotten the name, so it is no use to try again.
            raise SetupError(
                f"it is unregistered, but cannot be undone here: {error.cause}",
                "Restart the workers, or release that and register a replacement",
                repr(plugin),
            ) from error
        finally:
            for name in gone:
                self._accepted.pop(name, None)
        if changed:
            await self._announce()

    def _settle(self, updates: Mapping[str, PiecePlugin | None]) -> bool:
        """Accept plugins by name, ``None`` to drop one. Whether the record changed."""
        replaced = [p for name, p in self._accepted.items() if name in updates]
        added = {name: p for name, p in updates.items() if p is not None}
        kept = {name: p for name, p in self._accepted.items() if name not in updates}
        accepted = _oldest_first(kept | added)
        newest: dict[str, Piece] = {
            piece.section: piece
            for plugin in accepted.values()
            for piece in plugin._pieces()
        }
        changed = Record.of(self._worker).change(
            {
                piece.section: newest.get(piece.section)
                for plugin in (*replaced, *added.values())
                for piece in plugin._pieces()
            }
        )
        self._accepted = accepted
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
