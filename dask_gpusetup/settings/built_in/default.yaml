# Each worker gets a GPU of its own, the CPUs near it, spilling, a health check, and tags.
extends: false
device-assignment: true
cpu-affinity: true
cuda-context: true
spill-policy: true
health-check: true
resource-tags: true
