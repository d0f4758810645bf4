"""Gives the same input to a router on plain Linux and one under fibmirror, and compares them."""
