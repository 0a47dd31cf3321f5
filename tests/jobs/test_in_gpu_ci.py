"""gpu-ci's quick form has eight minutes, so whole jobs must not wait for their turn."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_whole_jobs_are_the_first_tests_of_arrays(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "gpu-ci")
    import stages
    import suite

    command = [sys.executable, ROOT / "gpu-ci/record.py", tmp_path, "--collect-only"]
    command += ["-qq", "-m", "gpu", "tests/gpu", "tests/jobs"]
    subprocess.run(command, cwd=ROOT, check=True)
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    cases = [suite.Case(**event) for event in events]
    jobs = [case for case in cases if case.module.endswith("test_array_jobs.py")]
    assert jobs
    assert not any(case.alone for case in jobs)
    assert stages.with_arrays(cases)[: len(jobs)] == jobs
