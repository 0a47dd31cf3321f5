import asyncio
import inspect

import pytest

from dask_gpusetup import SetupError
from dask_gpusetup.compat.patch import patched


class Server:
    def add(self, a, b=1):
        return a + b

    async def answer(self, comm, serializers=None):
        return serializers


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def test_a_patch_leaves_nothing_behind():
    server = Server()
    with patched(server, "add", doubled, expects="a b"):
        assert server.add(1, b=2) == 6
    assert server.add(1) == 2
    assert vars(server) == {}


def test_a_class_is_patched_for_every_instance_and_restored():
    class Child(Server):
        pass

    original = Server.add
    for owner in (Server, Child):
        with patched(owner, "add", doubled, expects="a b"):
            assert Child().add(1) == 4
        assert (Server.add, "add" in vars(Child)) == (original, False)


def test_a_handler_keeps_its_signature_and_stays_a_coroutine():
    original = Server().answer
    handlers = {"answer": original}

    async def wrapper(original, comm, **message):
        return [await original(comm, **message)]

    with patched(handlers, "answer", wrapper):
        handler = handlers["answer"]
        assert list(inspect.signature(handler).parameters) == ["comm", "serializers"]
        assert inspect.iscoroutinefunction(handler)
        assert asyncio.run(handler(None, serializers="dask")) == ["dask"]
    assert handlers == {"answer": original}


def test_a_later_wrapper_outlasts_the_patch():
    server = Server()
    with patched(server, "add", doubled):
        inner = server.add
        server.add = lambda a: inner(a) + 100
        assert server.add(1) == 104
    assert server.add(1) == 102


@pytest.mark.parametrize(
    ("name", "wrapper", "expects", "message"),
    [
        ("gone", doubled, "", "has no Server.gone"),
        ("add", doubled, "a c", r"parameters of add \(c\)"),
        ("add", lambda original, a: a, "a", r"parameters of add \(b\)"),
    ],
)
def test_a_changed_signature_is_refused(name, wrapper, expects, message):
    server = Server()
    with (
        pytest.raises(SetupError, match=message),
        patched(server, name, wrapper, expects=expects),
    ):
        pass
    assert vars(server) == {}
