"""Device values on the wire.

`sending` and `encoder` run in the sender. `delivery`, `decoder` and `no_gpu` travel
with each device value, and run in any receiver. `receiving` runs in a receiver with a
set-up, over a `connection` that may get the bytes from `shared_memory`. `rechunking` is
for the shards of a P2P rechunk, which take a way of their own.
`requests` and `calls` are for ``scatter``, actors and ``Client.run``, whose values come
as Dask has serialized them.
"""
