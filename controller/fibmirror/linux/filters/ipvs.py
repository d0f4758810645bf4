"""The addresses of IPVS's virtual and real servers. IPVS has no events.

They are read from /proc, since asking over netlink would load the module.
"""

import re
from pathlib import Path

# A line without its weight and its counts of connections.
_SERVER = re.compile(rb"^(  ->|\w+) +([0-9A-F]{8}|\[[0-9a-f:]+\])(?::[0-9A-F]{4})? +(\w+)", re.M)


def servers() -> list[tuple[bytes, bytes, bytes]]:
    """Each one's protocol or an arrow, its address, and its scheduler or forwarding method."""
    try:
        return _SERVER.findall(Path("/proc/thread-self/net/ip_vs").read_bytes())
    except FileNotFoundError:
        return []
