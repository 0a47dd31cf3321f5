# For a scheduler, which claims no GPU and keeps no pool. Add ucx-config if need be.
extends: false
