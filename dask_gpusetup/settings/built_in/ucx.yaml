# A pool, which UCX has to register only once, and the transports that UCX chooses.
extends: pool
rmm-pool:
  size: 0.5  # Users report that H100s are very slow to map pools of 0.8 or more.
ucx-config: true
