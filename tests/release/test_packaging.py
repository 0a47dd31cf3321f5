"""The package as users get it: outside the checkout, with only its own extras."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.harness import missing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_sdist(directory):
    run(sys.executable, "-m", "build", "--outdir", directory, ROOT, cwd=directory)
    assert len(list(directory.glob("*.tar.gz"))) == 1
    (wheel,) = directory.glob("*.whl")
    return wheel.as_uri()


def git_url(directory):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        missing("this needs git, and a checkout")
    # Python 3.11's own pip refuses a URL without a host.
    return ROOT.as_uri().replace("file://", "git+file://localhost", 1)


@pytest.mark.parametrize("source", [wheel_from_the_sdist, git_url])
def test_the_installed_demo_runs(tmp_path, source):
    requirement = f"dask-gpusetup[sim] @ {source(tmp_path)}"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", requirement, cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/dask_gpusetup/py.typed"))
    assert "tasks read back" in run("env/bin/dask", "gpusetup", "demo", cwd=tmp_path)
