"""gpu-ci's machinery, on the simulator."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

TESTS = """
import pytest
from tests.harness import missing

pytestmark = pytest.mark.gpu

def test_good(): pass
def test_bad(): raise ValueError("a | b")
def test_wanting(): missing("install a-library")
"""
BENCHMARK = """
import sys
if __name__ == "__main__":
    print("## Title", sys.argv[1:], "target: MISSED")
    sys.exit({})
"""


def gpu_ci(root, output, *arguments, **env):
    """Return the exit status, the last line, and the report."""
    done = subprocess.run(
        [sys.executable, root / "gpu-ci/run.py", "--output", output, *arguments],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    report = output / "report.md"
    text = report.read_text() if report.exists() else None
    return done.returncode, done.stdout.splitlines()[-1], text


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": 0}, "No GPU was found. Check `nvidia-smi`"),
        ({"broken": True}, "No GPU was found (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)"),
        ({"gpus": 1}, "These GPUs are simulated"),
    ],
    ids=["none", "broken", "simulated"],
)
def test_it_fails_without_a_real_gpu(simulate_gpus, tmp_path, machine, message):
    simulate_gpus(**machine)
    (tmp_path / "tests.xml").write_text("from an earlier run")
    status, last_line, report = gpu_ci(ROOT, tmp_path)
    assert status == 1
    assert message in last_line
    assert report.startswith(f"# GPU run: FAILED\n\n{message}")
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--benchmarks", "nothing"], "no benchmark 'nothing'. Choose from"),
        (["--wheels", "/dev/null"], "is not a folder"),
        (["--download", "wheels"], "needs --cuda"),
    ],
)
def test_bad_options(tmp_path, arguments, message):
    status, last_line, report = gpu_ci(ROOT, tmp_path, *arguments)
    assert (status, report) == (2, None)
    assert message in last_line


@pytest.mark.slow
def test_the_real_suite_on_one_simulated_gpu(simulate_gpus, tmp_path):
    sim = simulate_gpus(1)
    arguments = ["--no-install", "--allow-simulator", "--benchmarks"]
    status, _, report = gpu_ci(ROOT, tmp_path, *arguments)
    assert status == 0, report + (tmp_path / "tests.log").read_text()
    assert "The GPUs were SIMULATED" in report
    assert f"| 1024 | {sim.uuids[0]} |" in report
    assert "| distributed | " in report
    (driver_checks,) = [line for line in report.splitlines() if "test_driver" in line]
    assert driver_checks.endswith("| 0 | 0 |")
    assert "| needs the CUDA runtime, which does not work on the simulator |" in report


@pytest.fixture
def project(tmp_path):
    """A checkout with tests and benchmarks of its own."""
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "gpu-ci", root / "gpu-ci")
    (root / "dask_gpusetup").symlink_to(ROOT / "dask_gpusetup")
    files = {
        "pytest.ini": "[pytest]\nmarkers = gpu",
        "tests/__init__.py": "",
        "tests/harness.py": (ROOT / "tests/harness.py").read_text(),
        "tests/test_marked.py": TESTS,
        "tests/test_unmarked.py": "import a_package_that_is_not_installed",
        "benchmarks/harness.py": "raise SystemExit(1)",
        "benchmarks/slow.py": BENCHMARK.format(0),
        "benchmarks/crashing.py": BENCHMARK.format("'the reason'"),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.slow
def test_the_report_and_the_status_tell_what_happened(simulator, project, tmp_path):
    def run(*arguments):
        arguments += ("--no-install", "--allow-simulator")
        return gpu_ci(project, tmp_path / "out", *arguments, CI="true")

    status, last_line, report = run("--quick")
    assert status == 1
    assert last_line == (
        "FAILED: 1 of 3 tests failed. Benchmark crashing ended with status 1."
    )
    for expected in [
        "| tests.test_marked | 1 | 1 | 1 |",
        r"| tests.test_marked::test_bad | ValueError: a \| b |",
        "| install a-library | 1 |",
        "### slow\n\n#### Title ['--quick']",
        "### crashing: FAILED",
        "    the reason",
        "Targets missed: 2.",
    ]:
        assert expected in report

    status, _, report = run("-k", "good", "--benchmarks", "slow")
    assert (status, report.splitlines()[0]) == (0, "# GPU run: passed")
    assert "Targets missed: 1." in report

    status, last_line, _ = run("-k", "wanting", "--benchmarks")
    assert (status, last_line) == (1, "FAILED: No test ran. See tests.log.")


def write_wheel(folder, name, version, requires=None):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += f"Requires-Dist: {requires}\n" if requires else ""
    files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\n", "RECORD": ""}
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)


@pytest.mark.slow
def test_a_folder_of_wheels_gives_as_much_as_fits(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "gpu-ci")
    import packages

    write_wheel(tmp_path, "rmm", "1")
    write_wheel(tmp_path, "rmm", "2")
    write_wheel(tmp_path, "cudf", "1", "rmm==1")
    write_wheel(tmp_path, "clashing", "1", "rmm==2")
    pip = packages.Pip(tmp_path, wheels=tmp_path)

    # The index has pytest, and must not be asked.
    left_out = pip.install(["rmm"], ["pytest", "cudf", "clashing"])
    assert list(left_out) == ["pytest", "clashing"]
    assert "No matching distribution" in left_out["pytest"]
    assert "conflicting dependencies" in left_out["clashing"]
    monkeypatch.delenv("PYTHONPATH")
    assert packages.versions(pip.python) == {"cudf": "1", "rmm": "1"}
    with pytest.raises(packages.Stop, match=r"Cannot install what the tests need"):
        pip.install(["pytest"], [])
