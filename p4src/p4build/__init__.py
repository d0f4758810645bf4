"""Compiling p4src, and generating the definitions that P4 and C share with Python."""
