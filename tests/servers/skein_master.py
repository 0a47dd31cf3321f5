"""In place of YARN: skein's key-value service, and containers as local processes.

The containers' scripts reach it with skein's real command, over its real protocol.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import skein
from skein.proto import skein_pb2 as messages
from skein.proto import skein_pb2_grpc as services

from tests.servers import host

_ADDRESS = "127.0.0.1:7000"


class Master(services.AppMasterServicer):
    def __init__(self, uuids):
        self.values = {}
        self._free = list(uuids)
        self._changed = threading.Condition()
        self._security = skein.Security.new_credentials()
        certificate, key = self._security.cert_bytes, self._security.key_bytes
        self._server = grpc.server(ThreadPoolExecutor(16))
        services.add_AppMasterServicer_to_server(self, self._server)
        tls = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
        self._server.add_secure_port(_ADDRESS, tls)
        self._server.start()

    def run(self, application):
        """Start every container of a ``skein.ApplicationSpec`` at once."""
        return [
            self._start(f"{name}_{instance}", service)
            for name, service in application.services.items()
            for instance in range(service.instances)
        ]

    def _start(self, name, service):
        directory = Path(name).absolute()
        directory.mkdir()
        (directory / ".skein.crt").write_bytes(self._security.cert_bytes)
        (directory / ".skein.pem").write_bytes(self._security.key_bytes)
        (directory / ".skein.sh").write_text(service.script)
        count = service.resources.gpus
        uuids, self._free = self._free[:count], self._free[count:]
        env = {
            **service.env,
            "CUDA_VISIBLE_DEVICES": ",".join(uuids),
            "SKEIN_APPLICATION_ID": "application_1_1",
            "SKEIN_APPMASTER_ADDRESS": _ADDRESS,
            "SKEIN_CONTAINER_ID": name,
            "CONTAINER_ID": name,
            "LOCAL_DIRS": os.getcwd(),
        }
        return host.start(name, "bash", ".skein.sh", env=env, cwd=directory)

    def PutKey(self, request, context):
        with self._changed:
            self.values[request.key] = request.value
            self._changed.notify_all()
        return messages.PutKeyResponse()

    def GetRange(self, request, context):
        found = [self._item(request.start)] if request.start in self.values else []
        return messages.GetRangeResponse(
            count=len(found), result_type=request.result_type, result=found
        )

    def Watch(self, requests, context):
        key = next(requests).create.start
        yield messages.WatchResponse(type="CREATE", watch_id=1)
        with self._changed:
            self._changed.wait_for(lambda: key in self.values, host.TIMEOUT)
        yield messages.WatchResponse(type="PUT", watch_id=1, event=[self._item(key)])
        for _ in requests:
            yield messages.WatchResponse(type="CANCEL", watch_id=1)

    def stop(self):
        self._server.stop(0)

    def _item(self, key):
        return messages.KeyValue(key=key, value=self.values[key])
