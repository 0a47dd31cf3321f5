"""From profiles, YAML, variables and flags to pieces, and back. Not public."""
