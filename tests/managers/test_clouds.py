"""What a cloud would refuse, or run badly. No cluster is made, to stay offline."""

import re

import dask
import pytest

from dask_gpusetup import ConfigError, GPUSetup, RMMPool
from dask_gpusetup.deploy import _ec2_user_data
from dask_gpusetup.deploy.cloudprovider import ec2_options, gcp_options
from tests.managers.rendering import cloud_init
from tests.servers.host import need_package

SETUP = GPUSetup.from_profile() | RMMPool(0.5)
EC2 = {"instance_type": "g5.xlarge"}
GCP = {"gpu_type": "nvidia-l4", "scheduler_ngpus": 1}


@pytest.fixture(autouse=True)
def _package():
    need_package("dask_cloudprovider", "dask-cloudprovider")
    import dask_cloudprovider  # noqa: F401  It adds its defaults to Dask's config.


@pytest.mark.parametrize(
    ("make", "own", "key"),
    [(ec2_options, EC2, "ec2.ami"), (gcp_options, GCP, "gcp.source_image")],
)
def test_a_default_image_gets_a_warning_with_a_newer_one(make, own, key, recwarn):
    name = key.partition(".")[2]
    make(SETUP, **own, **{name: "own"})
    with dask.config.set({f"cloudprovider.{key}": "own"}):
        make(SETUP, **own)
    assert not recwarn
    with pytest.warns(UserWarning, match=rf"Pass {name}='.*ubuntu.*22\.?04"):
        make(SETUP, **own)


@pytest.mark.parametrize("security", [True, False])
def test_the_user_data_is_measured_as_dask_cloudprovider_writes_it(security):
    own = EC2 | {"ami": "own", "security": security}
    options = ec2_options(SETUP, **own)
    with dask.config.set(_ec2_user_data._tls_config(security)):
        real = len(cloud_init(options, "worker", gpu_instance=True))
    assert (real > 14_000) == security
    room = 16_384 - real
    ec2_options(SETUP, **own, docker_args="a" * (room - 200))
    with pytest.raises(ConfigError, match="EC2 takes 16384") as refusal:
        ec2_options(SETUP, **own, docker_args="a" * (room + 1))
    assert 16_384 < int(re.search(r"\d+", str(refusal.value))[0]) < 16_600
