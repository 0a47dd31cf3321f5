# Each worker gets a GPU of its own, the CPUs near it, spilling, and tags.
extends: false
device-assignment: true
cpu-affinity: true
cuda-context: true
spill-policy: true
resource-tags: true
