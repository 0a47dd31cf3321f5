# A worker that sees no GPU, even on a host that has some.
extends: false
device-assignment:
  devices: []
# With no GPU, this only lets the worker receive device results.
spill-policy: true
resource-tags: true
