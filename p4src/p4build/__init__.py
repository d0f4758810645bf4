"""Compiles p4src, and generates the definitions that P4 and C share with Python."""
