"""The order in which entries are written, so that no packet meets half a change."""
