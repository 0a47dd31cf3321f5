"""Which workers run a task, and how many workers of each kind there are."""
