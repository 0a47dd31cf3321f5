# A pool, which UCX has to register only once, and the transports that UCX chooses.
extends: pool
ucx-config: true
