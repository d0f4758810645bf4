"""Injects faults under traffic, for the chaos run and the failover benchmark."""
