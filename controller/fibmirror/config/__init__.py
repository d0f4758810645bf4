"""Reads and checks the settings, and the files that users write."""
