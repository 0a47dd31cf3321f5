"""gpu-ci's machinery, on the simulator."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import psutil
import pytest

from dask_gpusetup.testing import SimulatedGPU
from tests.conftest import ROOT
from tests.harness import wait_until

TESTS = """
import os, pytest
from tests.harness import missing

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(5)]

def test_good(): pass
def test_bad(): raise ValueError("a | b")
def test_wanting(): missing("install a-library")

@pytest.mark.parametrize("crash", [True, False])
def test_process(crash):
    if crash: os._exit(3)
"""
BENCHMARK = """
import sys
print("## Title", sys.argv[1:], "target: MISSED")
sys.exit({})
"""
# It leaves a process in another session, as the tests that start workers do.
HANGING = """
import pathlib, subprocess, time, pytest

@pytest.mark.gpu
def test_hanging():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    try:
        pathlib.Path("child.pid").write_text(str(child.pid))
        time.sleep(600)
    finally:
        child.kill()
"""
# The first two can end only together. Each test notes its start and its end.
SIDE_BY_SIDE = """
import pathlib, pytest
from tests.harness import wait_until

pytestmark = pytest.mark.gpu
NOTES = pathlib.Path("notes")

@pytest.fixture(autouse=True)
def noted(request):
    print("start", request.node.name, file=NOTES.open("a"))
    yield
    print("end", request.node.name, file=NOTES.open("a"))

def helper(): "free_memory"

def test_one(): wait_until(lambda: "test_other" in NOTES.read_text())
def test_watching(): helper()
def test_other(): wait_until(lambda: "test_one" in NOTES.read_text())
def test_torch(): pass
"""
SIMULATED = ("--no-install", "--allow-simulator")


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
        (["--time-limit", "0"], "--time-limit 0: give seconds"),
    ],
)
def test_bad_options(tmp_path, arguments, message):
    status, last_line, report = gpu_ci(ROOT, tmp_path, *arguments)
    assert (status, report) == (2, None)
    assert message in last_line


def test_every_benchmark_is_found(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "gpu-ci")
    import scripts
    import stages

    found = scripts.find_benchmarks(ROOT)
    assert set(stages.GPU_BENCHMARKS) < set(found)
    assert {path.stem for path in ROOT.glob("benchmarks/*.py")} == {*found, "harness"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(p.stem for p in ROOT.glob("benchmarks/*.py")))
def test_a_benchmark_imports_only_what_there_is(simulator, name):
    command = [sys.executable, "-c", f"import {name}"]
    subprocess.run(command, cwd=ROOT / "benchmarks", check=True)


@pytest.mark.parametrize(
    ("gib", "cores", "jobs"), [(80, 16, 8), (16, 64, 2), (4, 1, 1)]
)
def test_only_as_many_tests_run_at_once_as_fit(monkeypatch, gib, cores, jobs):
    monkeypatch.syspath_prepend(ROOT / "gpu-ci")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    import stages

    gpus = [{"total_memory": size * 2**30} for size in (999, gib)]
    assert stages.side_by_side(gpus) == jobs


@pytest.mark.slow
def test_the_real_tests_that_watch_or_fill_the_gpu_run_alone(tmp_path):
    command = [sys.executable, ROOT / "gpu-ci/record.py", tmp_path, "--collect-only"]
    subprocess.run([*command, "-qq", "-m", "gpu", "tests/gpu"], cwd=ROOT, check=True)
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    alone = {re.search(r"::(\w+)", e["name"])[1]: e["alone"] for e in events}
    assert alone["test_a_kind_reserves_limits_and_gives_back"]
    assert alone["test_the_whole_gpu_does_not_fit_beside_a_context"]
    assert not alone["test_the_log_and_the_statistics_see_each_allocation"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_real_suite_on_one_simulated_gpu(simulate_gpus, tmp_path):
    sim = simulate_gpus(1)
    arguments = ["--quick", "-k", "test_driver or managed", "--benchmarks", "spilling"]
    status, _, report = gpu_ci(ROOT, tmp_path, *SIMULATED, *arguments)
    assert status == 0, report + (tmp_path / "tests.log").read_text()
    assert "The GPUs were SIMULATED" in report
    assert f"| 1024 | {sim.uuids[0]} |" in report
    assert "| distributed | " in report
    assert re.search(r"\| tests/gpu/test_driver.py \| \d\d+ \| 0 \| \d \| 0 \|", report)
    assert "which the simulator lacks |" in report
    assert "RMM is hidden from both sides" in report
    assert " GB/s |" in report


@pytest.fixture
def project(tmp_path):
    """A checkout with tests and benchmarks of its own."""
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "gpu-ci", root / "gpu-ci")
    (root / "dask_gpusetup").symlink_to(ROOT / "dask_gpusetup")
    files = {
        "pytest.ini": "[pytest]\nmarkers = gpu\naddopts = --strict-markers",
        "tests/__init__.py": "",
        "tests/harness.py": (ROOT / "tests/harness.py").read_text(),
        "tests/test_marked.py": TESTS,
        "tests/test_unmarked.py": "import a_package_that_is_not_installed",
        "benchmarks/harness.py": "raise SystemExit(1)",
        "benchmarks/spilling.py": BENCHMARK.format(0),
        "benchmarks/crashing.py": BENCHMARK.format("'the reason'"),
        "benchmarks/silent.py": "def main(): print('never called')",
        "benchmarks/wanting.py": "import sys; print('It needs X.', file=sys.stderr)\n"
        "sys.exit(77)",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.slow
def test_the_report_and_the_status_tell_what_happened(simulator, project, tmp_path):
    def run(*arguments):
        return gpu_ci(project, tmp_path / "out", *arguments, *SIMULATED, CI="true")

    status, last_line, report = run("--quick")
    assert status == 1
    assert last_line == (
        "FAILED: 2 of 6 tests failed. Benchmark crashing ended with status 1. "
        "Benchmark silent printed nothing."
    )
    for expected in [
        "| tests/test_marked.py | 2 | 2 | 1 | 0 |",
        r"| tests/test_marked.py::test_bad | ValueError: a \| b |",
        "::test_process[True] | pytest ended with status 3 |",
        "| install a-library | 1 |",
        "needs a_package_that_is_not_installed, which is not installed | 1 |",
        "### spilling\n\n#### Title ['--quick']",
        "### crashing: FAILED",
        "    the reason",
        "### wanting: SKIPPED\n\nIt needs X.",
        "Targets missed: 2.",
    ]:
        assert expected in report
    junit = ElementTree.parse(tmp_path / "out/tests.xml")
    assert "raise ValueError" in junit.find(".//*[@name='test_bad']/failure").text

    status, _, report = run("-k", "good", "--benchmarks", "spilling")
    assert (status, report.splitlines()[0]) == (0, "# GPU run: passed")
    assert "Targets missed: 1." in report

    status, last_line, _ = run("-k", "wanting", "--benchmarks")
    assert (status, last_line) == (1, "FAILED: No test ran. See tests.log.")

    (project / "tests/test_unmarked.py").write_text("from tests.harness import gone")
    status, _, report = run("-k", "good", "--benchmarks")
    assert status == 1
    assert "| tests/test_unmarked.py | ImportError: cannot import name 'gone'" in report


@pytest.mark.slow
def test_the_order_and_what_runs_side_by_side(simulate_gpus, project):
    simulate_gpus([SimulatedGPU("80GiB")])
    (project / "tests/test_marked.py").write_text(SIDE_BY_SIDE)
    benchmarks = ["of_the_host", "overlap", "spilling"]
    for name in benchmarks:
        (project / f"benchmarks/{name}.py").write_text(
            f"print('{name}', file=open('notes', 'a')); print('Done.')"
        )
    with_16_cores = "import os, sys, run; os.sched_getaffinity = lambda _: range(16)"
    command = [sys.executable, "-c", f"{with_16_cores}; sys.exit(run.main())"]
    command += [*SIMULATED, "--benchmarks", *benchmarks]
    subprocess.run(command, cwd=project / "gpu-ci", check=True)
    notes = (project / "notes").read_text().splitlines()
    assert notes[:4] == ["start test_torch", "end test_torch", "spilling", "overlap"]
    assert sorted(notes[4:6]) == ["start test_one", "start test_other"]
    assert notes[8:] == ["start test_watching", "end test_watching", "of_the_host"]


def wait_until_ended(pid):
    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, f"process {pid} to end")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "opening"),
    [
        (signal.SIGTERM, "FAILED\n\nThe run was cut off by SIGTERM."),
        (signal.SIGKILL, "INCOMPLETE\n\nThis was written before the end, at: other"),
    ],
    ids=["SIGTERM", "SIGKILL"],
)
def test_a_run_that_is_cut_off_leaves_a_report(simulator, project, number, opening):
    (project / "tests/test_z.py").write_text(HANGING)
    command = [sys.executable, project / "gpu-ci/run.py", *SIMULATED]
    pid_file, report = project / "child.pid", project / "build/gpu-ci/report.md"
    with subprocess.Popen([*command, "-k", "good or hanging"]) as run:
        try:
            pid = wait_until(lambda: pid_file.exists() and pid_file.read_text())
            wait_until(lambda: "| tests/test_marked.py | 1 |" in report.read_text())
        finally:
            run.send_signal(number)
    assert run.returncode != 0
    text = report.read_text()
    assert text.startswith(f"# GPU run: {opening}")
    assert "### spilling\n\n#### Title []" in text
    assert "| Unfinished | Tests |\n| --- | --- |\n| tests/test_z.py::test_hang" in text
    assert "Benchmarks that did not finish: crashing, silent, wanting." in text
    wait_until_ended(int(pid))


@pytest.mark.slow
def test_what_hangs_is_stopped_and_the_run_goes_on(simulator, project, tmp_path):
    (project / "tests/test_marked.py").unlink()
    (project / "tests/test_cupy.py").write_text(HANGING)
    hanging = "import time; print('So far.'); time.sleep(600)"
    (project / "benchmarks/spilling.py").write_text(hanging)
    arguments = [*SIMULATED, "--time-limit", "36", "--benchmarks", "spilling", "silent"]
    status, last_line, report = gpu_ci(project, tmp_path / "out", *arguments)
    assert (status, last_line) == (
        1,
        "FAILED: 1 of 2 tests failed. Benchmark silent printed nothing. "
        "Time ran out for benchmark spilling.",
    )
    assert "| tests/test_cupy.py::test_hanging | stopped after 12 s |" in report
    assert "### spilling: UNFINISHED\n\nSo far." in report
    wait_until_ended(int((project / "child.pid").read_text()))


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
