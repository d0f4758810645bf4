"""A test double of a Tofino's P4Runtime and gNMI server. It holds entries, and forwards nothing.

It shares no code with the driver, so that each checks the other.
"""
