"""Turn any stock Dask worker into a well-set-up GPU worker."""
