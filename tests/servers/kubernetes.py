"""A real API server, controller manager and Dask operator, with a stand-in node."""

import importlib.util
import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.servers import host
from tests.servers.node import Node


class Kubernetes:
    def __init__(self, node):
        self.node = node

    def apply(self, *manifests):
        """``kubectl apply``, which refuses any field that the CRDs do not have."""
        kubectl("apply", "--validate=strict", "-f-", text=yaml.dump_all(manifests))

    def pods(self):
        return self.node.pods()


@pytest.fixture
def kubernetes(simulator, tmp_path):
    """A `Host` whose ``run(function)`` calls ``function(Kubernetes)``.

    ``KubeCluster`` and ``kubectl`` work there, in the namespace ``default``, for one
    cluster at a time. Its scheduler is at ``127.0.0.1:8786``.
    """
    host.need(
        *("etcd", "kube-apiserver", "kube-controller-manager", "kubectl"),
        install="conda install -c conda-forge etcd kubernetes-server kubernetes-client",
    )
    host.need("openssl", install="apt install openssl")
    host.need_package("dask_kubernetes", "dask-kubernetes")
    uuids = list(simulator.uuids)
    return host.Host(tmp_path, lambda directory: _running(directory, uuids))


def kubectl(*argv, text=None):
    return host.output("kubectl", "--cache-dir=cache", *argv, text=text)


@contextmanager
def _running(directory, uuids):
    token = secrets.token_hex()
    _configure(directory, token)
    host.start(
        *("etcd", "etcd", "--data-dir=etcd"),
        "--listen-client-urls=http://127.0.0.1:2379",
        "--advertise-client-urls=http://127.0.0.1:2379",
    )
    server = host.start(
        *("kube-apiserver", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=server.key",
        "--service-account-signing-key-file=server.key",
        "--disable-admission-plugins=ServiceAccount",
    )
    node = Node("https://127.0.0.1:6443", directory / "server.crt", token, uuids)
    host.wait_for(node.server_is_ready, "the API server", server)
    package = Path(importlib.util.find_spec("dask_kubernetes").origin).parent
    definitions = package / "operator/deployment/helm/dask-kubernetes-operator/crds"
    kubectl("create", "-f", definitions)
    host.wait_for(_definitions_are_established, "the CRDs", server)
    # Only now, or its garbage collector takes half a minute to notice the CRDs.
    host.start(
        *("kube-controller-manager", "kube-controller-manager", "--secure-port=0"),
        *("--kubeconfig=kubeconfig", "--leader-elect=false"),
        "--controllers=deployment,replicaset,garbagecollector",
    )
    operator = host.start(
        *("operator", sys.executable, "-m", "kopf", "run", "--standalone"),
        *("--all-namespaces", "-m", "dask_kubernetes.operator.controller"),
    )
    # KubeCluster gives the operator a fixed minute, which its start must not use up.
    ready = "Initial authentication has finished"
    host.wait_for(lambda: ready in operator.output, "the operator", operator)
    with node:
        yield Kubernetes(node)


def _definitions_are_established():
    # `kubectl wait` fails on a definition that has no status yet.
    return all(
        any(
            (condition["type"], condition["status"]) == ("Established", "True")
            for condition in definition.get("status", {}).get("conditions") or []
        )
        for definition in json.loads(kubectl("get", "crd", "-o=json"))["items"]
    )


def _configure(directory, token):
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", "server.key", "-out", "server.crt"),
        ],
        check=True,
        capture_output=True,
    )
    Path("tokens.csv").write_text(f"{token},test,test,system:masters\n")
    server = {
        "server": "https://127.0.0.1:6443",
        "certificate-authority": str(directory / "server.crt"),
    }
    context = {"cluster": "test", "user": "test", "namespace": "default"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    Path("kubeconfig").write_text(yaml.dump(config))
    os.environ["KUBECONFIG"] = str(directory / "kubeconfig")
    os.environ["DASK_KUBERNETES__RESOURCE_TIMEOUT"] = str(host.TIMEOUT)
    # Inside a Pod, these would send the clients to that Pod's own cluster.
    for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        os.environ.pop(name, None)
