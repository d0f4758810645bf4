"""Translates kernel state into table entries. It is pure, incremental and free of I/O."""
