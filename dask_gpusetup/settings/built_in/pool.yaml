# The default, with an RMM pool over most of the worker's share of its GPU.
extends: default
rmm-pool:
  size: 0.8
