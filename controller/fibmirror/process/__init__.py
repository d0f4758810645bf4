"""What a process needs from its host: its terminal, its heap, systemd and resident helpers."""
