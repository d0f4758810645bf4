"""The benchmarks, and the check that a full Internet table is forwarded as the kernel says."""
