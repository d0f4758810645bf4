"""The data planes. Each is a thin driver for the tables of `fibmirror.pipeline`."""
