"""Names the routing protocols, as `ip route` shows them after `proto`."""

NAMES = {
    2: "kernel",
    3: "boot",
    4: "static",
    9: "ra",
    11: "zebra",
    12: "bird",
    16: "dhcp",
    42: "babel",
    102: "tenant",
    186: "bgp",
    187: "isis",
    188: "ospf",
    189: "rip",
    196: "frr-static",
}


def name(protocol: int) -> str:
    return NAMES.get(protocol, str(protocol))
