import pytest

from dask_gpusetup.pieces.health_check.verdict import Evidence, guilty

ALONE = {"running": {"a": 0}, "failed": ["a"]}
LAST = {**ALONE, "is_replaced": False}


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (ALONE, ""),
        ({"running": {"a": 1, "seceded": 0}, "on_trial": "a"}, "a"),
        (LAST, "a"),
        ({**LAST, "failed": []}, ""),
        ({**LAST, "running": {"a": 0, "b": 0}}, ""),
        ({**LAST, "has_queued_work": True}, ""),
        ({**LAST, "has_queued_work": True, "has_peers": False}, "a"),
        ({"running": {"a": 2, "b": 1, "c": 2}, "failed": ["a", "b"]}, "a"),
    ],
)
def test_who_is_guilty(evidence, expected):
    assert guilty(Evidence(**evidence)) == set(expected)
