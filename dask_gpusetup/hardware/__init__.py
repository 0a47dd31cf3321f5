"""This host's GPUs, which of them a process may use, and the locks that claim them."""
