"""Hold the store's copies up after they have begun, or make them fail there."""

import threading
from contextlib import contextmanager

import pytest

from dask_gpusetup.hardware.cuda import copies


class Flight:
    def __init__(self):
        #: Raised by each copy, once its bytes have landed.
        self.fault = None
        self.failures = 0
        #: Set when a copy is being held up.
        self.is_reached = threading.Event()
        self._may_end = threading.Event()
        self._may_end.set()
        self._spared = None

    def hold(self):
        self.is_reached.clear()
        self._may_end.clear()

    def resume(self):
        self._may_end.set()

    @contextmanager
    def sparing_this_thread(self):
        self._spared = threading.get_ident()
        try:
            yield
        finally:
            self._spared = None

    def _end(self):
        if threading.get_ident() != self._spared:
            self.is_reached.set()
            assert self._may_end.wait(120)
            if fault := self.fault:
                self.failures += 1
                raise type(fault)(*fault.args)


@contextmanager
def copies_in_flight():
    flight, wait = Flight(), copies.Stream.wait

    def disturbed(stream):
        wait(stream)
        flight._end()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies.Stream, "wait", disturbed)
        try:
            yield flight
        finally:
            flight.resume()
