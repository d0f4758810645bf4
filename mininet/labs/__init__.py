"""Mininet labs: routers under fibmirror and hosts, each in a namespace of its own."""
