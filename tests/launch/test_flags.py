"""From dask-cuda's options to pieces."""

import numpy as np
import pytest

from dask_gpusetup import GPUSetup, RMMPool, SpillPolicy, UCXConfig
from dask_gpusetup.launch.host_options import take_setup
from dask_gpusetup.settings.flags import FLAGS
from dask_gpusetup.settings.sections import BUILT_IN, keys_of
from tests.harness import setup_from_flags


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", None),
        ("--no-rmm-async --no-rmm-managed-memory --no-rmm-track-allocations", None),
        ("--rmm-pool-size 0", None),
        ("--gpu-profile pool --rmm-pool-size 0", None),
        ("--rmm-pool-size 1GiB", RMMPool(2**30)),
        ("--rmm-maximum-pool-size 0.5", RMMPool(maximum=0.5)),
        ("--rmm-managed-memory", RMMPool(kind="direct", managed=True)),
        ("--rmm-managed-memory --no-rmm-async", RMMPool(kind="direct", managed=True)),
        (
            "--rmm-managed-memory --rmm-pool-size 0",
            RMMPool(kind="direct", managed=True),
        ),
        ("--rmm-managed-memory --rmm-pool-size 0.5", RMMPool(0.5, managed=True)),
        ("--rmm-managed-memory --gpu-profile pool", RMMPool(0.8, managed=True)),
        ("--rmm-track-allocations", RMMPool(kind="direct", track_allocations=True)),
        (
            "--rmm-track-allocations --rmm-async --rmm-pool-size 0",
            RMMPool(kind="async", track_allocations=True),
        ),
        ("--set-rmm-allocator-for-libs cupy", RMMPool(kind="direct", libraries="cupy")),
        (
            "--rmm-async --rmm-release-threshold 0.5",
            RMMPool(kind="async", release_threshold=0.5),
        ),
    ],
)
def test_rmm_flags_mean_what_they_do_in_dask_cuda(flags, expected):
    assert setup_from_flags(flags.split()).get(RMMPool) == expected


@pytest.mark.parametrize(
    ("given", "limit"),
    [("default", "auto"), ("auto", 1.0), (0, None), (None, None), ("1GiB", 2**30)],
)
def test_the_special_sizes(given, limit):
    setup = take_setup(None, {"device_memory_limit": given})
    assert setup.get(SpillPolicy) == SpillPolicy(limit)


def test_what_turns_spilling_on_and_off():
    def spills(**options):
        return take_setup(None, options).get(SpillPolicy)

    assert spills(data=dict) is None
    assert spills(data=dict, device_memory_limit=0.5) == SpillPolicy(0.5)
    assert spills(gpu_profile="no-spill", device_memory_limit="default") is None
    assert spills(enable_cudf_spill=False, cudf_spill_stats=1) == SpillPolicy()
    assert spills(enable_cudf_spill=True, cudf_spill_stats=1) == SpillPolicy(
        cudf=True, cudf_statistics=1
    )


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({"rmm_async": 0, "rmm_managed_memory": np.False_}, {}),
        ({"rmm_async": "false", "rmm_track_allocations": 0}, {}),
        ({"rmm_pool_size": False, "rmm_maximum_pool_size": 0}, {}),
        ({"rmm_release_threshold": "0", "rmm_allocator_external_lib_list": []}, {}),
        ({"enable_cudf_spill": 0, "cudf_spill_stats": 1}, {}),
        ({"rmm_async": np.True_}, {"rmm_async": True}),
        ({"rmm_pool_size": np.float32(0.5)}, {"rmm_pool_size": 0.5}),
        ({"rmm_pool_size": np.int64(2**30)}, {"rmm_pool_size": "1GiB"}),
        ({"device_memory_limit": False}, {"device_memory_limit": None}),
        # The text of a set differs between processes, which must agree on each id.
        pytest.param(
            {"pre_import": {"os", "abc"}}, {"pre_import": "abc,os"}, id="a set"
        ),
        ({"pre_import": {"os": 1}.keys()}, {"pre_import": "os"}),
        ({"devices": np.arange(2.0)}, {"devices": "0,1"}),
        ({"exclude_devices": np.int8(1)}, {"exclude_devices": "1"}),
        (
            {"enable_cudf_spill": 1, "cudf_spill_stats": True},
            {"enable_cudf_spill": True, "cudf_spill_stats": 1},
        ),
    ],
    ids=str,
)
def test_a_keyword_may_have_any_type_that_dask_cuda_takes(given, meaning):
    assert take_setup(None, dict(given)) == take_setup(None, dict(meaning))


def test_a_refused_transport_is_not_lost():
    setup = setup_from_flags(["--disable-nvlink"])
    assert setup.get(UCXConfig) == UCXConfig(nvlink=False)


def test_keywords_go_over_a_setup_key_by_key():
    options = {"rmm_pool_size": 0.25, "rmm_managed_memory": True, "nthreads": 2}
    setup = take_setup(GPUSetup(RMMPool(0.5, 0.9)), options)
    assert setup == GPUSetup(RMMPool(0.25, 0.9, managed=True))
    assert options == {"nthreads": 2}


def test_each_flag_stands_for_a_config_key_of_its_own():
    settings = [flag.setting.split(".") for flag in FLAGS]
    assert all(key in keys_of(BUILT_IN[section]) for section, key in settings)
    assert len({flag.setting for flag in FLAGS}) == len(FLAGS)
