"""Writes to the kernel for an operator. The mirror learns of it as of any other change."""
