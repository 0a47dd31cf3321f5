"""The order in which pieces are applied."""

from enum import IntEnum


class Stage(IntEnum):
    """Values for `Piece.stage`. Pieces run from the lowest, and are undone in reverse.

    Any other whole number works too, and falls between two of these.

    Examples
    --------
    >>> from dask_gpusetup import MemoryShare, Stage
    >>> Stage.CONTEXT < MemoryShare.stage < Stage.POOL
    True
    """

    #: `DeviceAssignment`.
    DEVICE = 0
    #: For variables that CUDA reads as it starts. Such a piece is refused once CUDA has
    #: started, where it would silently do nothing. A plain 5 only sets the order.
    BEFORE_CUDA = 5
    #: `CPUAffinity`.
    AFFINITY = 10
    #: `UCXConfig`.
    NETWORK = 15
    #: `CUDAContext`, which starts CUDA.
    CONTEXT = 20
    #: `RMMPool`.
    POOL = 30
    #: `SpillPolicy`.
    SPILL = 40
    #: `PreImport`.
    IMPORTS = 50
    #: `HealthCheck`, and any piece that names no stage.
    DEFAULT = 60
    #: `ResourceTags`.
    TAGS = 90
