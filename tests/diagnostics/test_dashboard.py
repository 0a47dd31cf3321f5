import json
import os
import shutil
import sys
import urllib.error

import pytest
from distributed import Client, LocalCluster

from dask_gpusetup import GPUDashboard
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN, fetch
from tests.diagnostics.test_metrics import device_array
from tests.harness import LOOPBACK, PRELOAD, MiB, missing, wait_until

_CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-dev-shm-usage", "--window-size=1240,800"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# Bokeh draws inside shadow roots, which selectors do not enter.
_FIND_ALL = """
const within = root => [...root.querySelectorAll("*")].flatMap(
    element => [element, ...(element.shadowRoot ? within(element.shadowRoot) : [])]);
return within(document).filter(e => e.matches(arguments[0])).map(e => e.innerText);
"""
_LATEST_SAMPLE = """
const source = [...Bokeh.documents[0].all_models].find(model => model.data?.disk);
return ["device", "host", "disk"].map(tier => source.data[tier].at(-1));
"""


@pytest.fixture
def browser(tmp_path, monkeypatch):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    try:
        from selenium import webdriver
    except ImportError:
        missing("install selenium")
    if not (chromium and driver):
        missing("install chromium and chromium-driver")
    monkeypatch.setenv("SE_OFFLINE", "true")
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*_CHROMIUM_FLAGS, f"--user-data-dir={tmp_path / 'chromium'}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def test_the_plugin_adds_the_page_once_under_the_prefix():
    with (
        LocalCluster(
            n_workers=0, scheduler_kwargs={"http_prefix": "/team"}, **LOOPBACK
        ) as local,
        Client(local) as client,
    ):
        port = local.scheduler.http_server.port
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(port, "team/gpusetup")
        client.register_plugin(GPUDashboard())
        client.register_plugin(GPUDashboard(), name="again")
        assert "<title>Dask" in fetch(port, "team/gpusetup")
        assert fetch(port, "team/system").count('href="gpusetup"') == 1


def test_a_scheduler_without_a_dashboard_is_left_alone(cluster):
    cluster.client.register_plugin(GPUDashboard())
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(cluster.scheduler.http_server.port, "gpusetup")


@pytest.mark.slow
def test_the_page_in_chromium(simulate_gpus, cluster, browser, tmp_path):
    sim = simulate_gpus(3)
    file = tmp_path / "scheduler.json"
    cluster.run(
        *(sys.executable, "-m", "dask", "scheduler", *PRELOAD),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--scheduler-file", file),
    )
    for name, device in [(AWKWARD, "0"), ("plain", "2")]:
        flags = ("--name", name, "--devices", device, "--device-memory-limit", "9MiB")
        cluster.worker("--scheduler-file", file, *PRELOAD, *flags, address=False)

    def shown(selector):
        return browser.execute_script(_FIND_ALL, selector)

    with Client(scheduler_file=str(file), timeout=120) as client:
        client.wait_for_workers(2, timeout=120)
        port = json.loads(file.read_text())["services"]["dashboard"]
        browser.get(f"http://127.0.0.1:{port}/system")
        browser.find_element("link text", "Gpusetup").click()

        wait_until(lambda: len(shown(".worker b")) == 2)
        cards = shown(".gpu")
        assert all(uuid in card for uuid, card in zip(sim.uuids, cards, strict=True))
        assert AWKWARD_SHOWN in cards[0]
        assert "(idle)" in cards[1]
        assert "plain" in cards[2]
        assert not shown(".gpu img")

        arrays = client.map(device_array, range(5), workers=["plain"])
        wait_until(
            lambda: browser.execute_script(_LATEST_SAMPLE) == [8 * MiB, 12 * MiB, 0]
        )
        wait_until(lambda: "host 12.00 MiB" in shown(".gpu")[2])
        del arrays

    browser.save_screenshot(str(tmp_path / "dashboard.png"))
    assert [
        line for line in browser.get_log("browser") if line["level"] == "SEVERE"
    ] == []
