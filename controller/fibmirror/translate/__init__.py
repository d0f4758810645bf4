"""The translation from kernel state to table entries. Pure, incremental and free of I/O."""
