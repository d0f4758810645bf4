"""Closes the data plane, from a process of its own, when the controller falls behind the kernel."""
