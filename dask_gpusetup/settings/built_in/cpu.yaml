# A worker that sees no GPU, even on a host that has some.
extends: false
device-assignment:
  devices: []
resource-tags: true
