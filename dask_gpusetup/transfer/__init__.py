"""Sending values that hold GPU memory between workers and clients.

`sending` and `encoder` run in the sender. `delivery`, `decoder` and `no_gpu` are sent
as source text with each device value, so a receiver need not have this package.
`receiving` runs in a worker that has it, over a `connection` that may get the bytes
from `shared_memory`. `rechunking` is for the shards of a P2P rechunk. `requests` and
`calls` are for ``scatter``, actors and ``Client.run``, whose values Dask serializes.
"""
