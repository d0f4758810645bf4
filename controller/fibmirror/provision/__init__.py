"""Writing to the kernel on an operator's behalf. The mirror learns of it as of any other change."""
