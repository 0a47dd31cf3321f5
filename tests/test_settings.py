import json
import re

import click
import dask
import pytest
from distributed.cli import dask_worker
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gpusetup import (
    ConfigError,
    CPUAffinity,
    CUDAContext,
    DeviceAssignment,
    GPUSetup,
    PreImport,
    ResourceTags,
    RMMPool,
    SpillPolicy,
    UCXConfig,
)
from dask_gpusetup.settings import travel
from tests.harness import setup_from_flags
from tests.on_worker import driver_backed
from tests.pieces.third_party import KernelCache


def test_a_setup_is_ordered_and_immutable():
    setup = GPUSetup(ResourceTags(), RMMPool(0.5), DeviceAssignment())
    assert list(setup) == [DeviceAssignment(), RMMPool(0.5), ResourceTags()]
    assert (setup | RMMPool(0.25)).get(RMMPool) == RMMPool(0.25)
    assert setup.without(RMMPool, ResourceTags) == GPUSetup(DeviceAssignment())
    assert setup.get(RMMPool) == RMMPool(0.5)


def test_a_contradiction_names_both_pieces():
    with pytest.raises(ConfigError, match=r"size=0\.5\).*contradicts.*size=0\.25"):
        GPUSetup(RMMPool(0.5), RMMPool(0.25))


def test_later_spellings_win(monkeypatch):
    def size(*flags):
        return setup_from_flags(["--gpu-profile", "pool", *flags]).get(RMMPool).size

    assert size() == 0.8
    with dask.config.set({"gpusetup.rmm-pool.size": "60%"}):
        assert size() == 0.6
        # As in a process that starts with the variable set.
        monkeypatch.setenv("DASK_GPUSETUP__RMM_POOL__SIZE", "0.4")
        with dask.config.set({"gpusetup.rmm-pool.size": 0.4}):
            assert size() == 0.4
            assert size("--rmm-pool-size", "0.2") == 0.2


@pytest.mark.parametrize(
    ("name", "value", "piece"),
    [
        ("DEVICE_ASSIGNMENT__DEVICES", "0", DeviceAssignment([0])),
        ("DEVICE_ASSIGNMENT__DEVICES", "0,1", DeviceAssignment([0, 1])),
        ("DEVICE_ASSIGNMENT__HIDE_PEERS", "yes", DeviceAssignment(hide_peers=True)),
        ("RMM_POOL__SIZE", "8e9", RMMPool(8_000_000_000)),
        ("PRE_IMPORT__MODULES", "json,os.path", PreImport(["json", "os.path"])),
    ],
)
def test_variables_are_normalised(monkeypatch, name, value, piece):
    monkeypatch.setenv(f"DASK_GPUSETUP__{name}", value)
    assert GPUSetup.from_config().get(type(piece)) == piece


def test_false_turns_a_piece_off():
    with dask.config.set({"gpusetup.cpu-affinity": False}):
        assert GPUSetup.from_config() == GPUSetup.from_profile().without(CPUAffinity)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rmm-pol": True}, "'rmm-pol'. Did you mean 'rmm-pool'"),
        ({"rmm-pool": {"sise": 0.5}}, "'rmm-pool.sise'. Did you mean 'size'"),
        ({"rmm-pool": {"size": 1.5}}, r"rmm-pool.size in .*size=1\.5 is ambiguous"),
        ({"rmm-pool": 0.5}, "keys under it: size"),
        ({"pre-import": True}, "needs 'modules'"),
        ({"os:getcwd": True}, "subclass of dask_gpusetup.Piece"),
    ],
)
def test_bad_settings_are_named(config, message):
    with pytest.raises(ConfigError, match=message):
        GPUSetup.from_config({"gpusetup": config})


def test_an_unknown_flag_gets_a_suggestion():
    with pytest.raises(ConfigError, match="--rmm-pool-size"):
        setup_from_flags(["--rmm-pool-sise", "0.5"])


def test_a_misspelt_flag_of_dasks_gets_dasks_as_the_suggestion():
    with (
        click.Context(dask_worker.main),
        pytest.raises(ConfigError, match="--nworkers"),
    ):
        setup_from_flags(["--nworker", "2"])


def test_a_third_party_piece_is_named_through_its_entry_point(tmp_path, monkeypatch):
    metadata = tmp_path / "kernels-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: kernels\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[dask_gpusetup.pieces]\nkernel-cache = tests.pieces.third_party:KernelCache\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config = {"gpusetup": {"profile": False, "kernel-cache": {"directory": "here"}}}
    setup = GPUSetup.from_config(config)
    assert setup == GPUSetup(KernelCache("here"))
    assert setup.to_config() == config


def test_a_function_is_written_by_name_or_refused():
    setup = GPUSetup(RMMPool(upstream=driver_backed))
    assert GPUSetup.from_config(json.loads(json.dumps(setup.to_config()))) == setup
    with pytest.raises(ConfigError, match="imported by name"):
        GPUSetup(RMMPool(upstream=lambda: None)).to_config()


text = st.text(min_size=1)
pieces = st.one_of(
    st.just(CUDAContext()),
    st.builds(PreImport, st.lists(st.sampled_from(["a", "b.c", "é"]), min_size=1)),
    st.builds(
        SpillPolicy,
        st.sampled_from(["auto", None]) | st.floats(0, 1),
        immutable=st.booleans(),
    ),
    st.builds(
        UCXConfig,
        nvlink=st.none() | st.booleans(),
        environment=st.dictionaries(
            st.just("UCX_NET_DEVICES"),
            st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1),
        ),
    ),
    st.builds(ResourceTags, st.dictionaries(text, st.floats(0, 1e12))),
    st.builds(
        RMMPool,
        size=st.floats(0, 1) | st.integers(101, 2**40),
        log_directory=st.none() | text,
    ),
    st.builds(
        DeviceAssignment,
        devices=st.none() | st.lists(st.integers(0, 15), unique=True),
        workers_per_gpu=st.integers(1, 8),
    ),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(pieces, unique_by=type))
def test_any_setup_travels_intact_in_one_plain_word(chosen):
    setup = GPUSetup(*chosen)
    word = setup.worker_options()["env"][travel.SETTINGS_VARIABLE]
    assert re.fullmatch(r"[\w.-]+", word, re.ASCII)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(travel.SETTINGS_VARIABLE, word)
        assert GPUSetup.from_config() == setup


def test_a_stored_job_script_of_the_first_format_is_still_read(monkeypatch):
    # Never regenerate this: users' scripts and manifests hold such words.
    word = (
        "v1.eyJwcm9maWxlIjpmYWxzZSwiZGV2aWNlLWFzc2lnbm1lbnQiOnsiZGV2aWNlcyI6WzEsMF0sI"
        "ndvcmtlcnMtcGVyLWdwdSI6Miwid2hlbi1mdWxsIjoiZXJyb3IiLCJoaWRlLXBlZXJzIjp0cnVlL"
        "CJyZXF1aXJlLWdwdSI6dHJ1ZX0sImNwdS1hZmZpbml0eSI6dHJ1ZSwidWN4LWNvbmZpZyI6eyJ0Y"
        "3AiOnRydWUsImluZmluaWJhbmQiOnRydWUsInJkbWFjbSI6dHJ1ZSwiZW52aXJvbm1lbnQiOnsiV"
        "UNYX05FVF9ERVZJQ0VTIjoibWx4NV8wOjEifX0sImN1ZGEtY29udGV4dCI6dHJ1ZSwicm1tLXBvb"
        "2wiOnsic2l6ZSI6MC41LCJtYXhpbXVtIjo4NTg5OTM0NTkyLCJsaWJyYXJpZXMiOlsiY3VweSJdL"
        "CJ1cHN0cmVhbSI6InBvb2xzOmJhc2UiLCJsb2ctZGlyZWN0b3J5IjoibXkgbG9ncyIsInN0YXRpc"
        "3RpY3MiOnRydWV9LCJzcGlsbC1wb2xpY3kiOnsiZGV2aWNlLWxpbWl0IjowLjQsImN1ZGYiOnRyd"
        "WUsImN1ZGYtc3RhdGlzdGljcyI6MSwiaW1tdXRhYmxlIjp0cnVlLCJwaW5uZWQtbGltaXQiOjEwN"
        "zM3NDE4MjR9LCJwcmUtaW1wb3J0Ijp7Im1vZHVsZXMiOlsiY3VkZiJdfSwicmVzb3VyY2UtdGFnc"
        "yI6eyJleHRyYSI6eyJGQVNUIjoxfX19"
    )
    monkeypatch.setenv("GPUSETUP_SETTINGS", word)
    assert GPUSetup.from_config() == GPUSetup(
        DeviceAssignment([1, 0], 2, "error", hide_peers=True, require_gpu=True),
        CPUAffinity(),
        UCXConfig(
            tcp=True,
            infiniband=True,
            rdmacm=True,
            environment={"UCX_NET_DEVICES": "mlx5_0:1"},
        ),
        CUDAContext(),
        RMMPool(
            0.5,
            "8GiB",
            libraries=["cupy"],
            upstream="pools:base",
            log_directory="my logs",
            statistics=True,
        ),
        SpillPolicy(
            0.4, cudf=True, cudf_statistics=1, immutable=True, pinned_limit="1GiB"
        ),
        PreImport(["cudf"]),
        ResourceTags({"FAST": 1}),
    )


@pytest.mark.parametrize(
    ("word", "message"), [("v9.e30", "Upgrade"), ("v1.eyJwcm9m", "damaged")]
)
def test_settings_that_did_not_arrive_whole_are_refused(monkeypatch, word, message):
    monkeypatch.setenv(travel.SETTINGS_VARIABLE, word)
    with pytest.raises(ConfigError, match=message):
        GPUSetup.from_config()
