"""How CuPy and PyTorch come to use the simulated runtime, and what it refuses.

tests/gpu/test_runtime.py has what it must do as NVIDIA's does.
"""

import ctypes
import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dask_gpusetup.testing import Simulator, _build, _cupy
from tests.gpu.ramps import MAKE, is_ramp, libraries
from tests.gpu.test_runtime import load_runtime
from tests.simulator.test_command import simulate

NO_KERNEL = "the GPU is simulated, and runs no kernel"


def cupy_round_trip():
    import cupy

    return cupy.asarray([1, 2, 3]).get().tolist()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache that has the simulator's libraries, and nothing for CuPy."""
    built = _build.libraries()
    copy = shutil.copytree(
        built, tmp_path / "dask-gpusetup" / built.name, symlinks=True
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    _build.libraries.cache_clear()
    yield copy.parent
    _build.libraries.cache_clear()


def test_what_is_not_simulated_says_so(simulator):
    def check():
        cudart = load_runtime()
        cudart.cudaGetErrorString.restype = ctypes.c_char_p
        for name in ("cudaLaunchKernel", "cudaIpcCloseMemHandle"):
            status = getattr(cudart, name)(*[None] * 8)
            assert status == cudart.cudaGetLastError() != 0
            yield cudart.cudaGetErrorString(status).decode()

    launch, other = simulator.run(lambda: list(check()))
    assert launch == NO_KERNEL
    assert "not supported by the GPU simulator (cudaIpcCloseMemHandle)" in other


@pytest.mark.cupy
def test_a_cupy_kernel_fails_clearly(simulator, tmp_path):
    def check():
        import cupy

        array = cupy.zeros(4)
        for compute in (
            array.copy,
            array.sum,
            lambda: cupy.random.default_rng().random(),
        ):
            with pytest.raises(RuntimeError, match=NO_KERNEL):
                compute()

    simulator.run(check, env={"CUPY_CACHE_DIR": str(tmp_path)})


@pytest.mark.torch
def test_a_torch_kernel_fails_clearly(simulator):
    def check():
        import torch

        tensor = torch.arange(4).cuda()
        with pytest.raises(RuntimeError, match=NO_KERNEL):
            tensor + 1
        return tensor.tolist()

    assert simulator.run(check) == [0, 1, 2, 3]


@libraries("cupy", "torch")
def test_numba_can_come_first(simulator, library):
    def check():
        return [is_ramp(MAKE[name](1), 1) for name in ("numba", library)]

    assert simulator.run(check) == [True, True]


@pytest.mark.cupy
def test_cupy_reaches_every_kind_of_child():
    def check():
        found = []
        for method in ("spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                found.append(pool.apply(cupy_round_trip))
        return found

    # This machine has a copy of the cache, and its caller sets a path of its own.
    with Simulator(1, all_users=True) as sim:
        env = {"PYTHONPATH": "elsewhere", "CUDA_VISIBLE_DEVICES": None}
        assert sim.run(check, env=env) == [[1, 2, 3]] * 2


def test_the_users_sitecustomize_still_runs(simulate_gpus, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    simulate_gpus(1)
    simulate_gpus(1, all_users=True)
    code = "import sitecustomize; print(sitecustomize.__file__)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["mine", str(tmp_path / "sitecustomize.py")]


@pytest.mark.cupy
def test_without_the_step_cupys_errors_name_it(own_cache, simulator):
    assert not _cupy.cupy_is_built()
    with pytest.raises(RuntimeError, match="Run `dask gpusetup simulate --build-cupy`"):
        simulator.run(cupy_round_trip)


@pytest.mark.slow
@pytest.mark.cupy
@pytest.mark.timeout(900)
def test_the_step_leaves_the_installed_cupy_alone(own_cache):
    def digests():
        files = Path(_cupy._installed_module()).parent.glob("*.so")
        return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}

    before = digests()
    use = "import cupy; assert cupy.asarray([7]).get() == 7"
    result = simulate("--build-cupy", sys.executable, "-c", use)
    assert result.exit_code == 0, result.output
    assert digests() == before != {}
    assert {file.suffix for file in (own_cache / "cupy").iterdir()} == {".so", ".lock"}


@pytest.mark.cupy
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "no-such-cxx"}, "needs a C++ compiler"),
        (
            {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull},
            "pip must reach an index",
        ),
    ],
)
def test_a_step_that_fails_says_why(own_cache, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = simulate("--build-cupy")
    assert result.exit_code == 1
    assert message in result.output
    assert [file.name for file in (own_cache / "cupy").iterdir()] == ["simulator.lock"]


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (None, "is not installed. Run `pip install cupy-cuda1"),
        ("11x", "needs cupy-cuda1"),
    ],
)
def test_the_step_needs_the_right_cupy(tmp_path, monkeypatch, installed, message):
    monkeypatch.setattr(_cupy, "_MODULE_PATH", "made_up/runtime")
    if installed:
        (module := tmp_path / "made_up").mkdir()
        (module / f"runtime{_cupy.sysconfig.get_config_var('EXT_SUFFIX')}").touch()
        (record := tmp_path / f"cupy_cuda{installed}-13.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: cupy-cuda{installed}\nVersion: 13.0\n")
        monkeypatch.syspath_prepend(tmp_path)
    result = simulate("--build-cupy")
    assert result.exit_code == 1
    assert message in result.output
