import pytest

from tests.simulator.calls import require, why_absent

collect_ignore_glob = ["*"] if why_absent("pyarrow") else []


@pytest.fixture(autouse=True, scope="module")
def _has_cudf():
    require("cudf")
