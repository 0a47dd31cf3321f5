"""Several kinds of worker in one cluster, and the work that belongs on each."""
