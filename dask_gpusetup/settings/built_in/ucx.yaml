# A pool, which UCX has to register only once, and the transports that UCX chooses.
extends: pool
rmm-pool:
  size: 0.5  # With 0.8 or more, H100s have been very slow to map each other's pools.
ucx-config: true
