"""Runs a lab: a plan of hosts, routers and cables, none of which touches the machine's network."""
