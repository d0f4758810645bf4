"""Offers `until` under the name by which users' labs import it."""

from fibmirror.mininet.waiting import until

__all__ = ["until"]
