"""Start a worker for each GPU of this host.

A *launcher* is `LocalGPUCluster` or `GPUWorkers`. It *claims* each worker's slot, which
is its GPU or its part of one, with a file lock that other processes can see.
"""
