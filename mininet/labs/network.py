"""Offers the running network under the name by which a lab imports it."""

from fibmirror.mininet.lab.network import Network

__all__ = ["Network"]
