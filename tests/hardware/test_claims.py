import os
import shutil
import stat
import threading
from contextlib import ExitStack

import pytest

from dask_gpusetup import Device, SetupError
from dask_gpusetup.hardware.claims import claim, claimed_shares

GPUS = [Device(i, f"GPU-{i}", "NVIDIA H100", 2**30) for i in range(4)]


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "claims"


@pytest.fixture
def take(directory):
    with ExitStack() as held:

        def take(devices=GPUS, slots=1):
            taken = claim(devices, slots, directory)
            held.callback(taken.release)
            return taken

        yield take


def test_the_least_claimed_gpu_comes_first(take):
    claims = [take(slots=2) for _ in range(10)]
    assert [c.device.index for c in claims] == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert [c.overcommits for c in claims] == [False] * 8 + [True] * 2


def test_a_released_slot_is_taken_next(take):
    claims = [take() for _ in GPUS]
    claims[2].release()
    again = take()
    assert (again.device, again.overcommits) == (GPUS[2], False)


def test_launches_that_divide_a_gpu_differently_cannot_overcommit(take, directory):
    one = GPUS[:1]
    assert not take(one, slots=2).overcommits
    assert not take(one, slots=4).overcommits
    assert sorted(claimed_shares(GPUS[0], directory)) == [0.25, 0.5]
    assert take(one, slots=3).overcommits
    assert take(one, slots=1).overcommits


def test_a_claim_is_divided_in_place(take, directory):
    one = GPUS[:1]
    first, second = take(one), take(one)
    first.divide(2)
    second.divide(2)
    assert (second.index, second.overcommits) == (1, False)
    assert claimed_shares(GPUS[0], directory) == [0.5, 0.5]
    second.divide(1)
    assert second.overcommits
    assert sorted(claimed_shares(GPUS[0], directory)) == [0.5, 1]


def test_every_user_can_use_what_is_created(take, directory):
    before = os.umask(0o077)
    try:
        take(GPUS[:1])
    finally:
        os.umask(before)
    (file,) = directory.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o1777
    assert stat.S_IMODE(file.stat().st_mode) == 0o666


def test_a_claim_is_renewed_after_its_file_is_deleted(take, directory):
    first = take(GPUS[:1])
    (directory / "GPU-0.lock").unlink()
    first.refresh()
    assert take().device == GPUS[1]


def test_a_newcomer_waits_for_claims_that_were_wiped_to_be_renewed(take, directory):
    first = take()
    shutil.rmtree(directory)
    threading.Timer(0.2, first.refresh).start()
    assert take().device == GPUS[1]


def test_junk_beside_the_lock_files_is_left_alone(take, directory):
    directory.mkdir()
    for name in ("notes.txt", "GPU-0.lock"):
        (directory / name).write_text("someone's")
    assert [take().device for _ in GPUS] == GPUS
    assert (directory / "notes.txt").read_text() == "someone's"
    assert (directory / "GPU-0.lock").read_text() == "someone's"


@pytest.mark.parametrize(
    "make",
    [lambda p: p.symlink_to(p.parent.parent / "target"), os.mkfifo, os.mkdir],
    ids=["link", "pipe", "directory"],
)
def test_a_lock_file_that_is_no_file_is_refused(take, directory, make):
    directory.mkdir()
    make(directory / "GPU-0.lock")
    with pytest.raises(SetupError, match=r"GPU-0\.lock.*gpusetup\.claims-directory"):
        take()
    assert not (directory.parent / "target").exists()


def test_a_directory_that_is_a_link_is_refused(take, directory, tmp_path):
    (tmp_path / "target").mkdir()
    directory.symlink_to(tmp_path / "target")
    with pytest.raises(SetupError, match="not a link"):
        take()
    assert not list((tmp_path / "target").iterdir())
