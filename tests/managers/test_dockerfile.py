"""What can be checked of the manual's Dockerfile without a container engine."""

import os
import re
import subprocess
import tomllib

from tests.conftest import ROOT
from tests.managers.rendering import write_tools

TEXT = (ROOT / "docs/guide/sites/Dockerfile").read_text().replace("\\\n", "")


def test_it_copies_all_that_the_package_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed += ["pyproject.toml"]
    copied = " ".join(re.findall(r"^COPY (.*) /src/", TEXT, re.M)).split()
    assert sorted(copied) == sorted(needed)
    extras = set(re.findall(r"[\w-]*cu1\d", TEXT))
    assert {"cu12"} < extras <= project["project"]["optional-dependencies"].keys()


def test_its_scheduler_script_runs_dasks_command(tmp_path):
    [command] = re.findall(r"^RUN (.*dask-scheduler)$", TEXT, re.M)
    subprocess.run(command.replace("/usr/local/bin", "."), shell=True, cwd=tmp_path)
    write_tools(tmp_path, dask="#!/bin/sh\nprintf '%s|' \"$@\"\n")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output([tmp_path / "dask-scheduler", "a b"], env=env)
    assert output == b"scheduler|a b|"
