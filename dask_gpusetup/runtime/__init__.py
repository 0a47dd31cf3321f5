"""The set-up of one running worker: its slot, its pieces and its environment."""
