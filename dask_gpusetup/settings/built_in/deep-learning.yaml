# The default, for PyTorch, JAX and TensorFlow: each worker sees only its own GPUs, and
# its libraries keep to its share of their memory.
extends: default
device-assignment:
  hide-peers: true
memory-share: true
