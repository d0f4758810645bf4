"""Runs the benchmarks, and checks that a full Internet table is forwarded as the kernel says."""
