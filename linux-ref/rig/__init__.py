"""Sealed namespaces and routers in them, for the tests, the labs and the benchmarks."""
