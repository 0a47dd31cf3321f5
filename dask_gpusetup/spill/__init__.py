"""Spilling GPU data to host memory and disk. Start at `device_store.DeviceStore`."""
