# Each worker gets a GPU of its own, the CPUs near it, and tags that say so.
extends: false
device-assignment: true
cpu-affinity: true
cuda-context: true
resource-tags: true
