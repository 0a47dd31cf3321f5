"""The doctor's trials with libraries that use the CUDA runtime."""

import pytest

from tests.diagnostics.test_doctor import doctor
from tests.simulator.calls import require


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--rmm-async"], ["--rmm-managed-memory"]])
def test_rmms_own_resources_pass_the_trial(flags):
    require("rmm")
    found = doctor("--rmm-pool-size", "256MiB", *flags, status=0)
    assert {("ok", "context"), ("ok", "pool")} <= set(found)


@pytest.mark.cupy
def test_a_cupy_array_at_the_top_of_a_script_is_found(machine, tmp_path):
    (tmp_path / "job.py").write_text("import cupy\n\nweights = cupy.empty(4)\n")
    found = doctor("--no-trials", "--script", "job.py", status=1, cwd=tmp_path)
    assert found["fault", "script"].startswith("job.py:")
    assert "cupy" in found["fault", "script"].partition("starts CUDA")[0]
