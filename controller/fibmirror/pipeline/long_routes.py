"""Declares the table in which a P4 pipeline may keep main's IPv6 routes that are longer than /64.

It is searched first, so the two tables act as one, and the other needs only half the key. Its
entries count as those of `main.ipv6_routes` everywhere but on the wire. So it is not in `TABLES`.
"""

from dataclasses import replace

from fibmirror.kernel.values import Family
from fibmirror.pipeline.tables import MAIN_ROUTES

LONGEST_SHORT_ROUTE = 64
SHORT_ROUTES = MAIN_ROUTES[Family.IPV6]
LONG_ROUTES = replace(SHORT_ROUTES, name="main.ipv6_long_routes", p4_size=None)
