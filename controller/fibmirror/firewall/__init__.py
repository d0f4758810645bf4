"""Compiles an nftables ruleset into one first-match table for each family. It does no I/O.

A packet *is* accepted, *is* dropped, or *may be* either, which is a punt.
"""
