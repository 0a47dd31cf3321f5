"""A whole set-up: pieces that work together."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import dask
from distributed import NannyPlugin

from dask_gpusetup.errors import ConfigError
from dask_gpusetup.model.piece import attribute_errors_to, in_order, plan_for
from dask_gpusetup.model.slot import Slot
from dask_gpusetup.model.slot_request import list_slots
from dask_gpusetup.pieces.device_assignment import DeviceAssignment
from dask_gpusetup.routes.command_line import PRELOAD
from dask_gpusetup.routes.nanny_plugin import SetupNannyPlugin
from dask_gpusetup.runtime.plugin import Piece
from dask_gpusetup.runtime.plugin_stack import PieceGroup
from dask_gpusetup.settings import sources, travel
from dask_gpusetup.settings.layers import Layer, read_layer

P = TypeVar("P", bound=Piece)


class GPUSetup(PieceGroup):
    """At most one piece of each kind, run in the right order and undone in reverse.

    Like a piece, it is an immutable value and a worker plugin.

    Examples
    --------
    >>> setup = GPUSetup.from_profile("default") | RMMPool(0.5)  # doctest: +SKIP
    >>> client.register_plugin(setup)  # doctest: +SKIP
    """

    def __init__(self, *pieces: Piece) -> None:
        by_section: dict[str, Piece] = {}
        for piece in pieces:
            if not isinstance(piece, Piece):
                raise ConfigError(
                    f"GPUSetup takes pieces, not {piece!r}. Write it like "
                    "GPUSetup(CUDAContext(), RMMPool(0.5)), or GPUSetup.from_profile()."
                )
            if (first := by_section.setdefault(piece.section, piece)) != piece:
                raise ConfigError(
                    f"{first!r} contradicts {piece!r}: a worker has one piece of each "
                    "kind. Keep one, or replace it with `setup | piece`."
                )
        self._ordered = in_order(by_section.values())

    @classmethod
    def from_profile(cls, profile: str | os.PathLike[str] = "default") -> GPUSetup:
        """The set-up of a profile alone: its name, a YAML file or YAML text."""
        asked = read_layer({"profile": profile}, "from_profile()")
        return cls._from_layers(sources.with_profile([asked]))

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None = None) -> GPUSetup:
        """The set-up in Dask's config and the environment, or else in ``config``."""
        if config is None:
            return cls._from_layers(sources.all_layers())
        given = read_layer(config, "the given config")
        return cls._from_layers(sources.with_profile([given]))

    @classmethod
    def _from_layers(cls, layers: list[Layer]) -> GPUSetup:
        return cls(*sources.pieces_from(layers))

    def to_config(self) -> dict[str, Any]:
        """Plain data for `from_config`, ``dask.config.set`` or a YAML file."""
        return {"gpusetup": travel.to_settings(self)}

    def get(self, kind: type[P]) -> P | None:
        """The piece of this kind, if there is one."""
        return next((piece for piece in self if isinstance(piece, kind)), None)

    def without(self, *kinds: type[Piece]) -> GPUSetup:
        """A set-up that lacks the pieces of these kinds."""
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, Piece)):
                raise ConfigError(
                    f"without() takes classes, not {kind!r}. "
                    "Write it like setup.without(RMMPool)."
                )
        return GPUSetup(*(piece for piece in self if not isinstance(piece, kinds)))

    def slots(self) -> list[Slot]:
        """A slot for each worker that this host has room for. Nothing is claimed.

        A host without a GPU has one slot, for a CPU worker.
        """
        with attribute_errors_to(self._assignment):
            return list_slots(self._assignment)

    def nanny_plugin(self) -> NannyPlugin:
        """A plugin that restarts workers with this set-up, each GPU as device 0.

        Register it with ``client.register_plugin``. It is for workers that have a
        nanny, present and later. The restart drops the results that they hold.
        """
        return SetupNannyPlugin(self._ordered)

    def worker_options(
        self, slot: Slot | None = None, **options: Any
    ) -> dict[str, Any]:
        """Keyword arguments that give a ``Nanny``'s worker this set-up, as plain data.

        Without a slot the worker picks one. Your own ``options`` are passed through,
        with ``env`` and ``preload_nanny`` added to, not replaced.
        """
        env = {**(options.get("env") or {})}
        env[travel.SETTINGS_VARIABLE] = travel.encode(self)
        if slot is not None:
            env |= plan_for(self._assignment, slot).env
            env[travel.SLOT_VARIABLE] = ",".join(d.uuid for d in slot.visible)
        return {**options, "env": env, **_with_nanny_preload(options)}

    @property
    def _assignment(self) -> DeviceAssignment:
        return self.get(DeviceAssignment) or DeviceAssignment()

    def _pieces(self) -> tuple[Piece, ...]:
        return self._ordered

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._ordered)

    def __or__(self, other: Piece | GPUSetup) -> GPUSetup:
        """Add pieces, in place of those of their kinds."""
        if not isinstance(other, Piece | GPUSetup):
            return NotImplemented
        return GPUSetup(*in_order([*self, *other._pieces()]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GPUSetup) and self._ordered == other._ordered

    def __hash__(self) -> int:
        return hash(self._ordered)

    def __repr__(self) -> str:
        return f"GPUSetup({', '.join(map(repr, self))})"


def _with_nanny_preload(options: Mapping[str, Any]) -> dict[str, Any]:
    # Passing either argument replaces its configured value, so start from that.
    names, argv = options.get("preload_nanny"), options.get("preload_nanny_argv")
    if names is None:
        names = dask.config.get("distributed.nanny.preload")
    if argv is None:
        argv = dask.config.get("distributed.nanny.preload-argv")
    names = [names] if isinstance(names, str) else list(names)
    if PRELOAD in names:
        return {"preload_nanny": names}
    if not argv:
        return {"preload_nanny": [*names, PRELOAD]}
    # One flat list would go to every preload, ours included.
    each = [list(argv) for _ in names] if isinstance(argv[0], str) else list(argv)
    return {"preload_nanny": [*names, PRELOAD], "preload_nanny_argv": [*each, []]}
