"""Imitates a Tofino's P4Runtime and gNMI server. It stores entries, and forwards nothing.

It shares no code with the driver, so that each checks the other.
"""
