"""What this host has: devices, visibility rules, claims. Not public."""
