"""Offers the parts of a plan under the names by which a lab imports them."""

from fibmirror.mininet.lab.plan import LINUX, Cable, Plan

__all__ = ["LINUX", "Cable", "Plan"]
