"""The differential tester: one router on plain Linux, one under fibmirror, and the same input."""
