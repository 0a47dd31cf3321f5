"""The page in Chromium, while things happen to the cluster and to the connection."""

import pytest
from distributed import Client, LocalCluster

from dask_gpusetup import GPUDashboard
from tests.diagnostics.test_dashboard import _FIND_ALL, browser  # noqa: F401
from tests.diagnostics.test_several_gpus import stored_on
from tests.harness import LOOPBACK, PRELOAD, wait_until
from tests.health import work
from tests.health.test_several_gpus import PAIR

pytestmark = pytest.mark.slow

_SELECT_UUID = """
const uuid = document.getElementById("hosts").shadowRoot.querySelectorAll(".uuid")[1];
getSelection().selectAllChildren(uuid);
"""
_PLOTS = """
return Bokeh.index.roots[0].child_views.map(view => {
    const legend = Bokeh.index.get_one(view.model.right[0]);
    return [view.frame.bbox.width, view.frame.bbox.right, legend.bbox.left,
            view.el.getBoundingClientRect().right];
});
"""


class Page:
    def __init__(self, chromium, cluster, local, client):
        self.browser, self.client, self.scheduler = chromium, client, local.scheduler
        self._cluster = cluster

    def worker(self, *flags):
        address = self.scheduler.address
        return self._cluster.worker(address, *PRELOAD, *flags, address=False)

    def open(self, workers):
        wait_until(lambda: len(self.scheduler.running) == workers)
        self.browser.get(f"http://127.0.0.1:{self.scheduler.http_server.port}/gpusetup")
        wait_until(lambda: "Last updated" in self.shown("#updated")[0])

    def shown(self, selector):
        return self.browser.execute_script(_FIND_ALL, selector)


@pytest.fixture
def page(simulate_gpus, cluster, browser):  # noqa: F811
    with LocalCluster(n_workers=0, **LOOPBACK) as local, Client(local) as client:
        client.register_plugin(GPUDashboard())
        yield Page(browser, cluster, local, client)


def test_spilling_on_a_second_gpu_in_a_narrow_window(simulate_gpus, page, tmp_path):
    sim, client = simulate_gpus(2), page.client
    page.browser.set_window_size(800, 1200)
    page.worker(*PAIR, "--device-memory-limit", "9MiB", "--name", "w" * 60)
    page.open(1)
    page.browser.execute_script(_SELECT_UUID)
    arrays = [client.submit(stored_on, at, pure=False) for at in (0, 1, 1, 1, 1)]

    def stands_out():
        client.gather(client.map(len, arrays, pure=False))
        return page.shown(".busy small")

    assert wait_until(stands_out) == ["its device 1, of 2 GPUs"]
    wait_until(lambda: "\nspilled so far\t0 B" not in page.shown(".gpu")[1])
    assert "\nspilled so far\t0 B" in page.shown(".gpu")[0]
    assert page.browser.execute_script("return `${getSelection()}`") == sim.uuids[1]
    wait_until(lambda: "stored_on\t5\t4.00 MiB" in page.shown(".record")[0])

    page.browser.save_screenshot(str(tmp_path / "narrow.png"))
    plots = page.browser.execute_script(_PLOTS)
    assert len(plots) == 2
    for width, data_end, legend_start, end in plots:
        assert width > 800 / 2  # The rest varies with the labels of the ticks.
        assert data_end <= legend_start
        assert end <= 800


def test_faults_that_no_worker_shows(simulate_gpus, page, tmp_path):
    sim = simulate_gpus(3)
    page.worker("--devices", "0", "--name", "well")
    poisoned = page.worker("--devices", "1", "--name", "poisoned")
    page.client.wait_for_workers(2, timeout=120)
    task = page.client.submit(work.poison, workers=["poisoned"])
    poisoned.failure()
    task.cancel()
    sim.damage_memory(2)
    page.open(1)
    wait_until(lambda: len(page.shown("li.warning")) == 2)
    page.browser.save_screenshot(str(tmp_path / "faults.png"))
    assert "worker poisoned on" in page.shown("li.warning")[1]
    assert "A context died at" in page.shown(".gpu")[1]
    [faulty] = page.shown(".faulty")
    assert (sim.uuids[2] in faulty, "Faulty, first seen at" in faulty) == (True, True)

    sim.reset_gpu(2)
    wait_until(lambda: not page.shown(".faulty"))
    assert "(idle)" in page.shown(".gpu")[2]


def test_it_reconnects_after_its_token_has_expired(page, monkeypatch):
    from bokeh.server.views import ws
    from selenium.common import WebDriverException

    sockets, stock_open, stock_payload = [], ws.WSHandler.open, ws.get_token_payload

    def noted(handler):
        sockets.append(handler)
        return stock_open(handler)

    monkeypatch.setattr(ws.WSHandler, "open", noted)
    page.open(0)
    [first] = sockets

    def five_minutes_later(token):
        expired = {"session_expiry": 0} if token == first._token else {}
        return stock_payload(token) | expired

    def is_new_and_fresh():
        try:
            is_new = page.browser.execute_script("return !window.isOld")
            return is_new and "GPU workers. Last" in "".join(page.shown("#updated"))
        except WebDriverException:  # It is loading.
            return False

    monkeypatch.setattr(ws, "get_token_payload", five_minutes_later)
    page.browser.execute_script("window.isOld = true")
    page.scheduler.loop.add_callback(first.ws_connection.stream.close)
    wait_until(is_new_and_fresh)
