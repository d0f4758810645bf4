"""Connects a process to its host: the terminal, the heap, systemd and resident processes."""
