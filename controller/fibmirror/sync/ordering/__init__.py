"""Orders the writes to a device, so that no packet meets half a change."""
