"""UCXConfig, held against the translation that Dask's UCX back ends really make."""

import importlib
import pickle

import click
import dask
import pytest
from distributed.cli.dask_scheduler import main as scheduler_command

from dask_gpusetup import (
    ConfigError,
    Device,
    GPUSetup,
    RMMPool,
    Slot,
    UCXConfig,
    list_devices,
)
from dask_gpusetup.pieces.ucx_config.ucx_library import _why_no_nvlink
from dask_gpusetup.routes.command_line import prepare_command
from dask_gpusetup.testing import SimulatedGPU

GPU = Slot(Device(0, "GPU-0", "NVIDIA H100", 2**30))


@pytest.fixture(params=["distributed_ucxx.ucxx", "distributed.comm.ucx"])
def translate(request, monkeypatch):
    """From a plan to UCX's variables. Both back ends import their library lazily."""
    try:
        prepare = importlib.import_module(request.param)._prepare_ucx_config
    except (ImportError, AttributeError):
        pytest.skip(f"this version of distributed does not go with {request.param}")
    monkeypatch.delenv("UCX_TLS", raising=False)

    def variables(piece, slot=GPU):
        with dask.config.set(piece.plan(slot).config):
            options, environment = prepare()
        return {f"UCX_{name}": value for name, value in options.items()} | environment

    return variables


@pytest.mark.parametrize(
    ("switches", "transports"),
    [
        ({"tcp": True}, "tcp,cuda_copy"),
        ({"tcp": True, "cuda_copy": False}, "tcp"),
        ({"cuda_copy": True}, "tcp,cuda_copy"),
        ({"nvlink": True}, "tcp,cuda_copy,cuda_ipc"),
        ({"infiniband": True}, "rc,tcp,cuda_copy"),
        ({"infiniband": True, "nvlink": True}, "rc,tcp,cuda_copy,cuda_ipc"),
        ({"nvlink": False}, "rc,tcp,cuda_copy"),
        ({"infiniband": "no"}, "tcp,cuda_copy,cuda_ipc"),
        ({"tcp": False, "nvlink": False, "infiniband": False}, "tcp,cuda_copy"),
        ({"cuda_copy": False}, "rc,tcp"),
        ({"shared_memory": True, "nvlink": True}, "tcp,sm,cuda_copy,cuda_ipc"),
    ],
)
def test_switches_become_the_transports_that_the_plan_shows(
    translate, switches, transports
):
    piece = UCXConfig(**switches)
    assert translate(piece)["UCX_TLS"] == transports
    assert piece.plan(GPU).figures["transports"] == transports.split(",")
    assert "cuda" not in translate(piece, Slot())["UCX_TLS"]


def test_by_default_ucx_chooses(translate):
    assert translate(UCXConfig()) == translate(UCXConfig(rdmacm=False)) == {}
    for slot, context in [(GPU, True), (Slot(), False)]:
        config = UCXConfig().plan(slot).config
        assert config["distributed-ucxx.create-cuda-context"] is context
        assert config["distributed.comm.ucx.create-cuda-context"] is context


@pytest.mark.parametrize("shared_memory", [None, True])
def test_rdmacm_and_further_variables(translate, shared_memory):
    environment = {"net-devices": ["mlx5_0:1", "mlx5_1:1"], "UCX_PROTO_ENABLE": False}
    piece = UCXConfig(
        infiniband=True,
        rdmacm=True,
        shared_memory=shared_memory,
        environment=environment,
    )
    found = translate(piece)
    assert found["UCX_SOCKADDR_TLS_PRIORITY"] == "rdmacm"
    assert found["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:1"
    assert found["UCX_PROTO_ENABLE"] == "n"
    assert ("UCX_MM_ERROR_HANDLING" in found) == bool(shared_memory)


def test_it_is_a_value_that_travels():
    piece = UCXConfig(nvlink="yes", environment={"rndv-thresh": 4096})
    same = UCXConfig(nvlink=True, environment={"UCX_RNDV_THRESH": "4096"})
    assert {piece, pickle.loads(pickle.dumps(piece))} == {same}
    assert GPUSetup.from_config(GPUSetup(piece).to_config()) == GPUSetup(piece)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rdmacm": True}, "RDMACM needs InfiniBand"),
        ({"nvlink": True, "cuda_copy": False}, "NVLink needs CUDA copy"),
        ({"tcp": True, "environment": {"tls": "rc"}}, "both choose transports"),
        ({"nvlink": "fast"}, "nvlink='fast' is not a yes or a no"),
        ({"environment": "UCX_TLS=rc"}, "is not a mapping"),
        ({"environment": {"a b": 1}}, "not a UCX variable's name"),
        ({"environment": {"tls": "rc", "UCX_TLS": "tcp"}}, "sets UCX_TLS twice"),
        ({"environment": {"tls": None}}, "no usable value"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        UCXConfig(**arguments)


def test_nvlink_contradicts_managed_memory():
    managed = GPUSetup(RMMPool(managed=True))
    with pytest.raises(ConfigError, match=r"UCXConfig\(nvlink=True\) contradicts RMM"):
        managed | UCXConfig(nvlink=True)
    assert (managed | UCXConfig(infiniband=True)).get(UCXConfig)


@pytest.mark.parametrize(
    ("params", "scheme", "refused"),
    [
        ({}, "tcp", "tcp"),
        ({}, "ucx", None),
        ({"protocol": "tcp,ucx"}, "tcp", None),
        ({"host": "ucx://127.0.0.1"}, "tcp", None),
        ({"host": "ucx-node"}, "tcp", "tcp"),
        ({"host": "tls://127.0.0.1"}, "tcp", "tls"),
    ],
)
def test_a_scheduler_takes_transports_only_on_ucx(params, scheme, refused):
    command = click.Context(scheduler_command)
    command.params = params
    # The empty sections take what the piece sets, and go with the block.
    config = {"distributed-ucxx": {}, "distributed.comm.ucx": {}}
    with dask.config.set(config | {"distributed.comm.default-scheme": scheme}):
        if refused:
            with pytest.raises(SystemExit, match=f"the protocol is {refused}://"):
                prepare_command(command, ["--enable-infiniband"])
        else:
            prepare_command(command, ["--enable-infiniband"])
            assert dask.config.get("distributed-ucxx.infiniband")


def test_nvlink_is_missed_on_any_of_a_workers_gpus(simulate_gpus):
    def reasons():
        first, linked, unlinked = list_devices()
        slots = [
            Slot(first, (unlinked,), other_devices=(linked,)),
            Slot(first, (linked,), other_devices=(unlinked,)),
            Slot(first, other_devices=(linked,)),
        ]
        return [_why_no_nvlink(slot, ["cuda_ipc"]) for slot in slots]

    sim = simulate_gpus([SimulatedGPU(nvlink=index < 2) for index in range(3)])
    fine, second, alone = sim.run(reasons)
    assert fine is None
    assert second.startswith(f"GPU 2 ({sim.uuids[2]}) has no active link")
    assert alone == "this worker sees no other GPU than its own"
