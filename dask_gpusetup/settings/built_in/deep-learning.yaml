# The default, for PyTorch, JAX and TensorFlow: each worker sees only its own GPUs, and
# its libraries keep to its share of their memory and of the cores.
extends: default
device-assignment:
  hide-peers: true
cpu-affinity:
  set-threads: true
memory-share: true
