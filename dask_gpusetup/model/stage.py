"""The order in which pieces are applied."""

from enum import IntEnum


class Stage(IntEnum):
    """Values for `Piece.stage`. Any other whole number falls between two of them."""

    DEVICE = 0
    #: A piece at this stage runs before CUDA starts, and is refused once it has.
    BEFORE_CUDA = 5
    AFFINITY = 10
    NETWORK = 15
    CONTEXT = 20
    POOL = 30
    SPILL = 40
    IMPORTS = 50
    DEFAULT = 60
    TAGS = 90
