"""Runs Mininet labs of hosts and of routers under fibmirror, each in a namespace of its own."""
