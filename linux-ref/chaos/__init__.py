"""Faults under traffic: the chaos run, and the benchmark of failover."""
