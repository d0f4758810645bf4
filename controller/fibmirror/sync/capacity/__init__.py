"""Decides what a device is given when its tables are too small for all that is wanted."""
