"""P4 switches, driven over P4Runtime."""
