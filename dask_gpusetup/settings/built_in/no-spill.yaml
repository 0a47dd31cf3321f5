# The default, with Dask's own store: results stay on the GPU.
extends: default
spill-policy: false
