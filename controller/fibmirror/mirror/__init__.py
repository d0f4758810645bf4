"""Runs the loop that follows the kernel, with its failover, audit and neighbour refresh."""
