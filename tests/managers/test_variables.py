"""A set-up as readable variables, and what a person may then change by hand."""

from dataclasses import dataclass

import dask
import pytest

from dask_gpusetup import (
    ConfigError,
    CPUAffinity,
    DeviceAssignment,
    GPUSetup,
    Piece,
    PreImport,
    ResourceTags,
    RMMPool,
    SetupError,
    SpillPolicy,
    deploy,
)
from dask_gpusetup.settings.sources import plugin_is_forbidden
from dask_gpusetup.settings.variables import to_variables
from tests.managers.rendering import dask_cluster, setup_in

SIZE = "DASK_GPUSETUP__RMM_POOL__SIZE"


@dataclass(frozen=True, repr=False)
class Anything(Piece):
    value: object = "default"


def test_each_argument_is_an_ordinary_variable():
    setup = GPUSetup(
        DeviceAssignment([2, 0], hide_peers=True),
        RMMPool("8GiB", 1.0, log_directory="/logs/a"),
        PreImport(["cupy", "a.b"]),
        ResourceTags({"Fast": 1}),
    )
    variables = to_variables(setup, quoted=True)
    assert variables == {
        "GPUSETUP_SETTINGS": "device-assignment,rmm-pool,pre-import,resource-tags",
        "DASK_GPUSETUP__DEVICE_ASSIGNMENT__DEVICES": "2,0",
        "DASK_GPUSETUP__DEVICE_ASSIGNMENT__HIDE_PEERS": "true",
        SIZE: "8GiB",
        "DASK_GPUSETUP__RMM_POOL__MAXIMUM": "1.0",
        "DASK_GPUSETUP__RMM_POOL__LOG_DIRECTORY": "/logs/a",
        "DASK_GPUSETUP__PRE_IMPORT__MODULES": "cupy,a.b",
        "DASK_GPUSETUP__RESOURCE_TAGS__EXTRA": '{"Fast":1}',
    }
    assert setup_in(variables) == setup


@pytest.mark.parametrize("value", [None, "1", "", [1], 2**30, {"B": [True, "{[]:1}"]}])
def test_a_third_partys_piece_arrives_with_any_plain_value(value):
    setup = GPUSetup(Anything(value))
    assert setup_in(to_variables(setup)) == setup


@pytest.mark.parametrize("setup", [GPUSetup(), GPUSetup(CPUAffinity())])
def test_the_hosts_config_files_add_nothing(setup):
    with dask.config.set({"gpusetup": {"profile": "pool", "pre-import.modules": "a"}}):
        assert setup_in(to_variables(setup)) == setup


def test_edits_by_hand_count(recwarn):
    variables = to_variables(GPUSetup(RMMPool(0.5, log_directory="$A"), SpillPolicy()))
    edited = variables | {SIZE: "0.25", "DASK_GPUSETUP__SPILL_POLICY__CUDF": "true"}
    assert setup_in(edited) == GPUSetup(
        RMMPool(0.25, log_directory="$A"), SpillPolicy(cudf=True)
    )
    assert setup_in(variables, "--rmm-pool-size=0.75").get(RMMPool).size == 0.75
    assert setup_in(variables, "--rmm-pool-size=0") == GPUSetup(SpillPolicy())
    assert not recwarn
    with pytest.warns(UserWarning, match="--rmm-log-directory is overridden"):
        found = setup_in(variables, "--rmm-log-directory=a")
    assert found.get(RMMPool).log_directory == "$A"
    with pytest.raises(ConfigError, match=r"GPUSETUP_SETTINGS.* mean 'rmm-pool'"):
        setup_in({"GPUSETUP_SETTINGS": "cuda-context,rmm-pol"})


@pytest.mark.parametrize(
    "flag", ["--rmm-pool-size=0.25", "--rmm-pool-size=0", "--device-memory-limit=0"]
)
def test_a_whole_word_warns_only_of_the_flags_that_it_overrides(flag, recwarn):
    setup = GPUSetup(RMMPool(0.5), SpillPolicy())
    variables = setup.worker_options()["env"]
    found = setup_in(variables, "--rmm-pool-size=50%", "--pre-import=a")
    assert (found, list(recwarn)) == (setup | PreImport(["a"]), [])
    with pytest.warns(UserWarning, match=f"{flag.partition('=')[0]} is overridden"):
        assert setup_in(variables, flag) == setup


def test_a_flag_that_dask_cuda_dropped_is_explained():
    with pytest.raises(ConfigError, match="dask-cuda dropped the option"):
        setup_in({}, "--enable-jit-unspill")


def test_a_forbidden_scheduler_plugin_travels(monkeypatch):
    with dask.config.set({"gpusetup.scheduler-plugin": False}):
        variables = to_variables(GPUSetup(CPUAffinity()))
    assert not plugin_is_forbidden()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert plugin_is_forbidden()


def test_a_setting_among_the_users_variables_is_not_lost_in_silence():
    env = [{"name": SIZE, "value": "0.5"}]
    with pytest.warns(UserWarning, match=f"{SIZE} is left out"):
        made = deploy.kubernetes.cluster_spec(GPUSetup(), dask_cluster(env=env), gpus=0)
    assert SIZE not in str(made)


@pytest.mark.parametrize(
    "value",
    [
        "a b" * 9999,
        [1] * 9999,
        (1,) * 999,
        {n: n for n in range(999)},
        [[1]] * 999,
        10**999,
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_error_keeps_its_fix_and_the_start_of_a_long_value(value):
    cause = f"Dask's size={value!r} is wrong"
    for error in (ConfigError(f"{cause}. Fix it."), SetupError(cause, "Fix it")):
        assert str(error).startswith(cause[:50])
        assert str(error).endswith(" is wrong. Fix it.")
        assert len(str(error)) < 600
