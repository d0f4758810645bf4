"""Generates random prefixes that nest and touch, and the addresses at their edges."""

import random
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Network = IPv4Network | IPv6Network

# Every generated address lies in one of these.
DESTINATIONS = {4: ip_network("198.18.0.0/15"), 6: ip_network("2001:db8::/32")}
CONNECTED = {4: ip_network("10.0.0.0/8"), 6: ip_network("fc00::/7")}
SOURCES = {4: ip_network("172.16.0.0/12"), 6: ip_network("fd00::/16")}
# The halves of the IPv6 destinations, in an episode with SRv6.
STEERED, SEGMENTS = DESTINATIONS[6].subnets()


def cluster(rng: random.Random, within: Network, count: int) -> list[Network]:
    """Each prefix branches off an earlier one, at any length, as a trie finds hardest."""
    bits = within.max_prefixlen
    first = int(within.network_address)
    anchors = [first + rng.randrange(within.num_addresses)]
    found: list[Network] = []
    for _ in range(count):
        length = rng.randint(within.prefixlen + 1, bits)
        if rng.random() < 0.3:
            # Byte boundaries are the commonest lengths, and a trie's strides often end there.
            length = min(max(length // 8 * 8 + rng.choice((-1, 0, 0, 1)), within.prefixlen), bits)
        address = rng.choice(anchors)
        if rng.random() < 0.5 and length > within.prefixlen:
            address ^= 1 << (bits - length) | rng.getrandbits(bits - length)
            anchors.append(address)
        found.append(type(within)((address, length), strict=False))
    return found


def near(rng: random.Random, prefix: Network) -> str:
    """The prefix's first or last address, one just outside it, or now and then any inside it."""
    first, last = int(prefix.network_address), int(prefix.broadcast_address)
    number = rng.choice((first, last, first, last, first - 1, last + 1, rng.randint(first, last)))
    kind = IPv4Address if prefix.version == 4 else IPv6Address
    address = kind(number % 2**prefix.max_prefixlen)
    if any(address in allowed[prefix.version] for allowed in (DESTINATIONS, CONNECTED, SOURCES)):
        return str(address)
    return near(rng, DESTINATIONS[prefix.version])
