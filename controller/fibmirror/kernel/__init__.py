"""Models the kernel's state as plain values. `netlink` fills it, and `translate` reads it."""
