"""Compiles the P4 program with p4c, alone or with the files of a user laid over it."""
