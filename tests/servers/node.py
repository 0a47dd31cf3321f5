"""In place of a kubelet and NVIDIA's device plugin: Pods as local processes."""

import json
import re
import ssl
import threading
from urllib.request import Request, urlopen

from tests.servers import host

_PODS = "/api/v1/namespaces/default/pods"
_CLUSTERS = "/apis/kubernetes.dask.org/v1/namespaces/default/daskclusters"
_READY = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]


def gpus_of(container):
    return int(
        container.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0)
    )


def run_container(name, container, uuids):
    """Start a container's command. Without GPUs it sees all, as CUDA images do."""
    env = {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}
    argv = [
        re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), str(word))
        for word in [*container.get("command", []), *container.get("args", [])]
    ]
    if uuids:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    return host.start(name, *argv, env=env)


class Node:
    """Runs each Pod while it exists, once the GPUs in its limits are free."""

    def __init__(self, server, certificate, token, uuids):
        self._server = server
        self._tls = ssl.create_default_context(cafile=certificate)
        self._token = token
        self._free = list(uuids)
        self._running = {}
        self._ready = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_step, daemon=True)

    def __enter__(self):
        self._thread.start()

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()

    def pods(self):
        return json.loads(self._call(_PODS))["items"]

    def server_is_ready(self):
        try:
            return self._call("/readyz") and self._call("/api/v1/namespaces/default")
        except OSError:
            return False

    def _call(self, path, patch=None):
        request = Request(
            self._server + path,
            data=patch and json.dumps(patch).encode(),
            method="PATCH" if patch else "GET",
            headers={
                "Authorization": f"Bearer {self._token}",
                "Content-Type": "application/merge-patch+json",
            },
        )
        with urlopen(request, context=self._tls, timeout=60) as response:
            return response.read()

    def _keep_in_step(self):
        while not self._stop.wait(0.2):
            pods = {pod["metadata"]["name"]: pod for pod in self.pods()}
            for name in self._running.keys() - pods.keys():
                command, uuids = self._running.pop(name)
                command.kill()
                self._free += uuids
            for name, pod in pods.items():
                if name not in self._running:
                    self._start(name, pod)
                elif name not in self._ready and _is_scheduler(pod):
                    self._report_if_ready(name, _cluster_of(pod))

    def _start(self, name, pod):
        container = pod["spec"]["containers"][0]
        if (count := gpus_of(container)) > len(self._free):
            return
        if _is_scheduler(pod):
            cluster = _cluster_of(pod)
            host.add_name(f"{cluster}-scheduler.default")
            host.add_name(f"{cluster}-scheduler.default.svc.cluster.local")
        uuids, self._free = self._free[:count], self._free[count:]
        self._running[name] = run_container(name, container, uuids), uuids

    def _report_if_ready(self, name, cluster):
        if host.listens(8786):
            status = {"phase": "Running", "conditions": _READY}
            self._call(f"{_PODS}/{name}/status", {"status": status})
            # Two of the operator's handlers race, and may leave the cluster Pending
            # for ever: https://github.com/dask/dask-kubernetes/issues/968
            self._call(f"{_CLUSTERS}/{cluster}", {"status": {"phase": "Running"}})
            self._ready.add(name)


def _cluster_of(pod):
    return pod["metadata"]["labels"]["dask.org/cluster-name"]


def _is_scheduler(pod):
    return pod["metadata"]["labels"].get("dask.org/component") == "scheduler"
