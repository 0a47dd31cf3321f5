"""A JAX array from its bytes. This module is sent to peers as source text."""

import importlib
from typing import Any


def rebuild(data: Any, form: tuple[Any, ...], sharding: Any = None) -> Any:
    """Return the array. Without a ``sharding`` it goes to JAX's default device."""
    # ``key`` is the kind of random keys that the array holds, if it does.
    dtype, shape, weak_type, committed, key = form
    jax = importlib.import_module("jax")
    host = importlib.import_module("numpy").frombuffer(data, dtype).reshape(shape)
    # JAX narrows 64-bit types outside x64 mode, which a task may have set locally.
    home = "jax" if hasattr(jax, "enable_x64") else "jax.experimental"
    with importlib.import_module(home).enable_x64(True):
        array = jax.device_put(host, sharding)
        if committed and sharding is None:
            array = jax.device_put(array, array.sharding)
    if weak_type:  # JAX has no public way to ask for one
        array.aval = array.aval.update(weak_type=True)
    # Raise an out-of-memory error here, not in the task that reads the array.
    array.block_until_ready()
    return array if key is None else jax.random.wrap_key_data(array, impl=key)
