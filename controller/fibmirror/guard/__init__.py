"""The guard: a process that closes the data plane when the controller falls behind the kernel."""
