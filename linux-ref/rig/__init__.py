"""Provides sealed namespaces with routers in them, for the tests, labs and benchmarks."""
