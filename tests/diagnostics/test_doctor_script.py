"""``doctor --script``."""

import textwrap

from dask_gpusetup.diagnostics.doctor.script import check_script
from tests.diagnostics.commands import gpusetup

START = 'ctypes.CDLL("libcuda.so.1").cuInit(0)'


def write(directory, name, text):
    (directory / name).write_text(textwrap.dedent(text).lstrip("\n"))
    return name


def test_the_import_that_starts_cuda_is_named(simulator, tmp_path):
    write(tmp_path, "eager.py", f"import ctypes\n{START}\nharmless = 1\n")
    write(tmp_path, "middle.py", "import json\nimport eager\n")
    write(tmp_path, "job.py", "import os\nimport middle\nopen('ran', 'w')\n")
    done = gpusetup("doctor", "--no-trials", "--script", "job.py", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert (
        "fault    script: job.py:2 `import middle` starts CUDA, "
        f"through {tmp_path / 'eager.py'}:2 `{START}`."
    ) in done.stdout
    assert not (tmp_path / "ran").exists()


def _check(*runs):
    return [check_script(argv, timeout) for argv, timeout in runs]


def test_each_way_for_a_script_to_end(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = {
        "library": """
            from cuda.bindings import driver
            import os; os.chdir("/")
            driver.cuInit(0)
        """,
        "guarded": f"""
            import ctypes, sys
            if __name__ == "__main__" and sys.argv[1] == "--go":
                {START}
        """,
        "late": f"""
            import ctypes
            from distributed import Client
            client = Client("tcp://127.0.0.1:1")
            {START}
        """,
        "ours": f"""
            import ctypes
            from dask_gpusetup import local_cluster
            if __name__ == "__main__":
                cluster = local_cluster()
                {START}
        """,
        "clean": f"import ctypes\ndef task():\n    {START}\n",
        "raises": "import absent_module",
        "exits": "raise SystemExit('no input')",
    }
    runs = [([write(tmp_path, f"{n}.py", s), "--go"], 100) for n, s in scripts.items()]
    runs.append(([write(tmp_path, "slow.py", "import time\ntime.sleep(600)")], 0.3))
    expected = [
        ("fault", "library.py:3 `driver.cuInit(0)` starts CUDA. "),
        ("warning", f"guarded.py:3 `{START}` starts CUDA. Workers that a nanny"),
        ("ok", "does not start CUDA before it calls Client()"),
        ("ok", "does not start CUDA before it calls local_cluster()"),
        ("ok", "clean.py does not start CUDA"),
        ("warning", "it raised ModuleNotFoundError"),
        ("warning", "status 1: no input"),
        ("warning", "it took more than 0.3 s"),
    ]
    for finding, (level, part) in zip(
        simulator.run(_check, *runs), expected, strict=True
    ):
        assert finding.level == level, finding
        assert part in finding.message
