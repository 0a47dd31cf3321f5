import os
import random
import sys
from dataclasses import dataclass, field

import pytest

from dask_gpusetup import Piece, Plan, Stage, on_import
from dask_gpusetup.settings.sections import BUILT_IN
from dask_gpusetup.testing import check_piece
from tests.on_worker import UPSTREAM
from tests.pieces.third_party import KernelCache

ARGUMENTS = {
    "device-assignment": {"workers_per_gpu": 2},
    "pre-import": {"modules": "colorsys"},
    "resource-tags": {"extra": {"FAST": 1}},
    "rmm-pool": {"size": 0.5, "upstream": UPSTREAM},
}


@pytest.mark.parametrize("kind", [*BUILT_IN.values(), KernelCache])
def test_every_piece_keeps_the_contract(kind):
    check_piece(kind(**ARGUMENTS.get(kind.section, {})))


@dataclass(frozen=True)
class Unhashable(Piece):
    names: list = field(default_factory=list)


@dataclass(frozen=True)
class Wavering(Piece):
    def plan(self, slot):
        return Plan(figures={"draw": random.random()})


@dataclass(frozen=True)
class Untidy(Piece):
    def apply(self, worker, slot):
        os.environ["LEFT_BEHIND"] = "1"


@dataclass(frozen=True)
class Leaky(Piece):
    def apply(self, worker, slot):
        worker.cache = {}
        worker.handlers["mine"] = worker.stream_handlers["mine"] = print
        worker.metrics = {**worker.metrics, "mine": id}
        sys.path.append("mine")
        worker.hook = on_import("absent", print)
        worker.hook.__enter__()


@dataclass(frozen=True)
class Throttling(Piece):
    def apply(self, worker, slot):
        worker.transfer_outgoing_count_limit = 1


@dataclass(frozen=True)
class BeforeCUDA(Piece):
    stage = Stage.BEFORE_CUDA


def test_a_piece_that_must_precede_cuda_can_be_checked():
    check_piece(BeforeCUDA())


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (Unhashable, "hashable"),
        (Wavering, "not vary"),
        (Untidy, "restore: environment"),
        (Leaky, r"attributes, worker.handlers, worker.metrics, \S+, sys.path, imp"),
        (Throttling, "restore: the worker's attributes$"),
    ],
)
def test_the_contract_catches(kind, rule):
    with pytest.raises(AssertionError, match=rule):
        check_piece(kind())
