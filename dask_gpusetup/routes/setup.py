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

    Like a piece, it is an immutable value and a worker plugin. ``setup | other`` adds a
    piece or a set-up, in place of the pieces of those kinds. Iterating gives the pieces
    in running order.

    Parameters
    ----------
    *pieces
        In any order.

    Raises
    ------
    ConfigError
        If an argument is no piece, two pieces of one kind differ, or two conflict.

    Notes
    -----
    With ``client.register_plugin``:

    - An equal piece changes nothing, and another replaces only its own kind.
    - A new `DeviceAssignment` can change a worker's share, but not its GPU. Without
      one, a worker that already uses a GPU stays on it.
    - If a running worker refuses, it keeps its data and its set-up. The client gets the
      `SetupError`, and the registration is withdrawn from every worker.
    - A worker that lacks this package cannot withdraw the plugin. Give it a ``name``,
      so that you can unregister it yourself.

    Examples
    --------
    >>> from dask_gpusetup import CUDAContext, GPUSetup, RMMPool
    >>> GPUSetup(RMMPool(0.5), CUDAContext()) | RMMPool(0.25)
    GPUSetup(CUDAContext(), RMMPool(size=0.25))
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
        """Build the set-up of a profile. Dask's config overrides nothing in it.

        Parameters
        ----------
        profile
            A profile's name, a YAML file, or YAML text.

        Returns
        -------
        GPUSetup

        Raises
        ------
        ConfigError
            If the profile cannot be found, or is invalid.

        Examples
        --------
        >>> from dask_gpusetup import GPUSetup, RMMPool
        >>> GPUSetup.from_profile("pool").get(RMMPool)
        RMMPool(size=0.8)
        """
        asked = read_layer({"profile": profile}, "from_profile()")
        return cls._from_layers(sources.with_profile([asked]))

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None = None) -> GPUSetup:
        """Build the set-up that Dask's config and the environment describe.

        Parameters
        ----------
        config
            Settings to use instead, with or without the top key ``gpusetup``. They
            extend the default profile, unless they name another or ``False``.

        Returns
        -------
        GPUSetup

        Raises
        ------
        ConfigError
            If a setting is invalid. It names the key, and where that was written.

        Examples
        --------
        >>> from dask_gpusetup import GPUSetup
        >>> GPUSetup.from_config({"profile": False, "rmm-pool": {"size": "50%"}})
        GPUSetup(RMMPool(size=0.5))
        """
        if config is None:
            return cls._from_layers(sources.all_layers())
        given = read_layer(config, "the given config")
        return cls._from_layers(sources.with_profile([given]))

    @classmethod
    def _from_layers(cls, layers: list[Layer]) -> GPUSetup:
        return cls(*sources.pieces_from(layers))

    def to_config(self) -> dict[str, Any]:
        """Write the set-up as plain data.

        Returns
        -------
        dict
            For `from_config`, ``dask.config.set`` or a YAML file.

        Raises
        ------
        ConfigError
            If a piece's class, or a function among its arguments, cannot be imported.

        Examples
        --------
        >>> from dask_gpusetup import GPUSetup, RMMPool
        >>> GPUSetup(RMMPool(0.5)).to_config()
        {'gpusetup': {'profile': False, 'rmm-pool': {'size': 0.5}}}
        """
        return {"gpusetup": travel.to_settings(self)}

    def get(self, kind: type[P]) -> P | None:
        """Look a piece up.

        Parameters
        ----------
        kind
            Its class, such as `RMMPool`.

        Returns
        -------
        Piece or None
        """
        return next((piece for piece in self if isinstance(piece, kind)), None)

    def without(self, *kinds: type[Piece]) -> GPUSetup:
        """Return a copy that lacks some pieces.

        Parameters
        ----------
        *kinds
            Their classes. One that the set-up lacks is ignored.

        Returns
        -------
        GPUSetup

        Raises
        ------
        ConfigError
            If an argument is not a piece's class.
        """
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, Piece)):
                raise ConfigError(
                    f"without() takes classes, not {kind!r}. "
                    "Write it like setup.without(RMMPool)."
                )
        return GPUSetup(*(piece for piece in self if not isinstance(piece, kinds)))

    def slots(self) -> list[Slot]:
        """List a slot for each worker that this host has room for, claimed or not.

        This claims nothing, and does not start CUDA.

        Returns
        -------
        list of Slot
            Faulty GPUs have none. A host without a GPU has one, for a CPU worker.

        Raises
        ------
        SetupError
            If the driver is broken, or the host lacks the GPUs that the set-up needs.

        Examples
        --------
        >>> from dask_gpusetup import DeviceAssignment, GPUSetup
        >>> pairs = GPUSetup(DeviceAssignment(gpus_per_worker=2)).slots()
        >>> [[device.index for device in slot.devices] for slot in pairs]
        [[0, 1], [2, 3]]
        """
        with attribute_errors_to(self._assignment):
            return list_slots(self._assignment)

    def nanny_plugin(self) -> NannyPlugin:
        """Make a plugin that restarts workers with this set-up, each GPU as device 0.

        Use it where CUDA has already started on the workers. Its pieces replace those
        of their kinds. A worker without a nanny gets nothing.

        Returns
        -------
        distributed.NannyPlugin
            For ``client.register_plugin``. It reaches present and later nannies.

        Notes
        -----
        Registering restarts each worker, which drops its results. So does
        ``client.unregister_worker_plugin(name, nanny=True)``. If a new worker cannot be
        set up, its nanny starts one as before, the client gets the error, and the
        registration is withdrawn, with any earlier one of that name.
        """
        return SetupNannyPlugin(self._ordered)

    def worker_options(
        self, slot: Slot | None = None, **options: Any
    ) -> dict[str, Any]:
        """Make the keyword arguments that give a ``Nanny``'s worker this set-up.

        Parameters
        ----------
        slot
            One of `slots`. Without it, the worker claims a free one on its own host.
        **options
            Your own for the nanny. ``env`` and ``preload_nanny`` are copied and added
            to, and the rest are passed through.

        Returns
        -------
        dict
            What it adds is plain text, and safe in a shell and in YAML.

        Raises
        ------
        ConfigError
            If the set-up cannot be written as plain data: see `to_config`.

        Examples
        --------
        >>> from dask_gpusetup import GPUSetup
        >>> setup = GPUSetup.from_profile()
        >>> options = setup.worker_options(setup.slots()[1], nthreads=1)
        >>> options["env"]["CUDA_VISIBLE_DEVICES"], options["preload_nanny"]
        ('1,2,3,0', ['dask_gpusetup'])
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
