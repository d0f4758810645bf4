"""Drives the XDP data plane: its maps, its program and the links that it runs on."""
