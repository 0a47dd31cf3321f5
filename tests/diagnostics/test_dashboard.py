import json
import os
import re
import shutil
import signal
import sys
import urllib.error

import pytest
from distributed import Client, LocalCluster

from dask_gpusetup import GPUDashboard, local_cluster
from dask_gpusetup.diagnostics.dashboard_data import SAMPLER, DashboardData
from tests.diagnostics.commands import AWKWARD, AWKWARD_SHOWN, fetch
from tests.diagnostics.test_metrics import device_array
from tests.diagnostics.test_states import set_pause
from tests.harness import LOOPBACK, PRELOAD, MiB, missing, wait_until

_CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-dev-shm-usage", "--window-size=1024,800"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# Bokeh draws inside shadow roots, which selectors do not enter.
_FIND_ALL = """
const within = root => [...root.querySelectorAll("*")].flatMap(
    element => [element, ...(element.shadowRoot ? within(element.shadowRoot) : [])]);
return within(document).filter(e => e.matches(arguments[0])).map(e => e.innerText);
"""
_LATEST_SAMPLE = """
const source = Bokeh.documents[0].get_model_by_name("tiers");
return ["device", "host", "disk"].map(tier => source.data[tier].at(-1));
"""
_TRAFFIC = """
const {label, ys} = Bokeh.documents[0].get_model_by_name("traffic").data;
return Object.fromEntries(label.map((name, line) => [name, Math.max(...ys[line])]));
"""
_BAR_HEIGHT = 'return document.querySelector(".navbar").offsetHeight'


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


def test_a_local_cluster_has_the_page_and_pays_nothing_until_it_is_opened():
    with local_cluster(n_workers=0, **LOOPBACK) as local:
        port, timers = (
            local.scheduler.http_server.port,
            local.scheduler.periodic_callbacks,
        )
        assert '<a href="gpusetup">GPU Workers: Health' in fetch(port, "system")
        assert SAMPLER not in timers
        assert GPUDashboard.name not in local.scheduler.plugins
        assert "<title>Dask" in fetch(port, "gpusetup")
        wait_until(lambda: SAMPLER in timers)


def test_sampling_ends_a_while_after_the_last_look(cluster, monkeypatch):
    data, timers = (
        DashboardData(cluster.scheduler),
        cluster.scheduler.periodic_callbacks,
    )
    wait_until(lambda: all(data.look()))
    timer = timers[SAMPLER]
    monkeypatch.setattr("dask_gpusetup.diagnostics.dashboard_data.WINDOW_SECONDS", 0)
    wait_until(lambda: SAMPLER not in timers and not timer.is_running())


def test_a_scheduler_without_a_dashboard_is_left_alone(cluster):
    cluster.client.register_plugin(GPUDashboard())
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(cluster.scheduler.http_server.port, "gpusetup")


@pytest.mark.slow
def test_the_page_in_chromium(simulate_gpus, cluster, browser, tmp_path):
    from selenium.webdriver import ActionChains

    sim = simulate_gpus(3)
    file = tmp_path / "scheduler.json"
    scheduler = cluster.run(
        *(sys.executable, "-m", "dask", "scheduler", *PRELOAD),
        *("--host", "127.0.0.1", "--port", "0", "--dashboard-address", "127.0.0.1:0"),
        *("--scheduler-file", file),
    )
    for name, device in [(AWKWARD, "0"), ("plain", "2")]:
        flags = ("--name", name, "--devices", device, "--device-memory-limit", "9MiB")
        flags += ("--memory-limit", "8GiB")
        cluster.worker("--scheduler-file", file, *PRELOAD, *flags, address=False)

    def shown(selector):
        return browser.execute_script(_FIND_ALL, selector)

    with Client(scheduler_file=str(file), timeout=120) as client:
        client.wait_for_workers(2, timeout=120)
        port = json.loads(file.read_text())["services"]["dashboard"]
        browser.get(f"http://127.0.0.1:{port}/system")
        more = browser.find_element("link text", "More...")
        ActionChains(browser).move_to_element(more).perform()
        browser.find_element("partial link text", "GPU Workers").click()

        wait_until(lambda: len(shown(".worker b")) == 2)
        cards = shown(".gpu")
        assert all(uuid in card for uuid, card in zip(sim.uuids, cards, strict=True))
        assert AWKWARD_SHOWN in cards[0]
        assert "(idle)" in cards[1]
        assert "plain" in cards[2]
        assert not shown(".gpu img")
        assert browser.execute_script(_BAR_HEIGHT) < 50

        arrays = client.map(device_array, range(5), workers=["plain"])
        wait_until(
            lambda: browser.execute_script(_LATEST_SAMPLE) == [8 * MiB, 12 * MiB, 0]
        )
        wait_until(lambda: "on host\t12.00 MiB" in shown(".gpu")[2])
        assert "device limit\t9.00 MiB" in shown(".gpu")[2]

        def stands_out():
            client.gather(client.map(len, arrays, workers=["plain"], pure=False))
            return shown(".busy b") == ["Worker plain"]

        wait_until(stands_out)
        wait_until(lambda: browser.execute_script(_TRAFFIC).get("worker plain"))
        assert list(browser.execute_script(_TRAFFIC)) == ["worker plain"]

        client.run(set_pause, 0.001)
        wait_until(lambda: shown(".state") == ["paused"] * 2)
        assert any("is paused" in problem for problem in shown("li.fault"))

    browser.save_screenshot(str(tmp_path / "dashboard.png"))
    assert [
        line for line in browser.get_log("browser") if line["level"] == "SEVERE"
    ] == []

    # A scheduler that hangs does not even close the connection.
    wait_until(lambda: "Last updated at" in shown("#updated")[0])
    scheduler.process.send_signal(signal.SIGSTOP)
    [warning] = wait_until(lambda: shown("#updated.stale"))
    assert re.search(r"out of date: it was last updated at [0-9:]{8} UTC", warning)
    below = browser.find_element("css selector", "#updated ~ div")
    assert float(below.value_of_css_property("opacity")) < 1
    browser.save_screenshot(str(tmp_path / "out-of-date.png"))
    scheduler.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not shown(".stale"))
