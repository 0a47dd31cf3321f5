"""Check that this host can run the set-up that the settings ask for."""
