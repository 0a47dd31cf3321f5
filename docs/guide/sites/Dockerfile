# From the root of a clone: docker build -f docs/guide/sites/Dockerfile -t my/image:1 .
FROM python:3.12-slim

# cu13 for a driver of CUDA 13. Add ucx-cu12 or ucx-cu13, after a comma, for UCX.
ARG EXTRAS=cu12
COPY pyproject.toml /src/
COPY dask_gpusetup /src/dask_gpusetup
# Add the libraries that your tasks use.
RUN pip install --no-cache-dir "/src[${EXTRAS}]" bokeh prometheus-client

# The Helm chart runs this script, which distributed 2026.6 dropped.
RUN printf '#!/bin/sh\nexec dask scheduler "$@"\n' > /usr/local/bin/dask-scheduler \
 && chmod +x /usr/local/bin/dask-scheduler

# The driver comes from the host: by NVIDIA's container toolkit, or on GKE at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
