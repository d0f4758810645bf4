"""Drives P4 switches over P4Runtime."""

import os

# gRPC's C core would otherwise add lines of its own to our one-line errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
