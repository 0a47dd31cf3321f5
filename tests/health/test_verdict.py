import pytest

from dask_gpusetup.pieces.health_check.verdict import Evidence, guilty

ALONE = {"running": {"a": 0}, "failed": ["a"]}
LAST = {**ALONE, "is_replaced": False}


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (ALONE, ""),
        ({**ALONE, "was_idle": False}, ""),
        ({**ALONE, "was_idle": True}, "a"),
        ({"running": {"a": 0}, "was_idle": True}, ""),
        ({"running": {"a": 1}, "was_idle": True}, "a"),
        ({"running": {"a": 3, "b": 0}, "failed": ["b"]}, "a"),
        (LAST, "a"),
        ({**LAST, "failed": []}, ""),
        ({**LAST, "running": {"a": 0, "b": 0}}, ""),
        ({**LAST, "running": {"a": 0, "b": 0}, "has_peers": False}, "a"),
        ({**LAST, "was_idle": False}, ""),
        ({**LAST, "was_idle": False, "has_peers": False}, "a"),
        ({"running": {"a": 2, "b": 1, "c": 2}, "failed": ["a", "b"]}, "a"),
    ],
)
def test_who_is_guilty(evidence, expected):
    assert guilty(Evidence(**evidence)) == set(expected)
