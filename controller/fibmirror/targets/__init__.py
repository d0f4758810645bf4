"""Drives the data planes. Each target is a thin driver for the tables of `pipeline`."""
