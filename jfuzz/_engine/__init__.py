"""The loop on the device."""
