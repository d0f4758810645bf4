"""Names the messages of nf_tables, and decodes the parts that several of them share."""

import re

from fibmirror.kernel.nftables import Code, Verdict
from fibmirror.netlink import connections
from fibmirror.netlink.framing import Attributes, attribute_list, attributes, pack

GROUP = 7
_SUBSYSTEM = 10 << 8
NEW_TABLE, GET_TABLE, DEL_TABLE = (_SUBSYSTEM | n for n in range(3))
NEW_CHAIN, GET_CHAIN, DEL_CHAIN = (_SUBSYSTEM | n for n in range(3, 6))
NEW_RULE, GET_RULE, DEL_RULE = (_SUBSYSTEM | n for n in range(6, 9))
NEW_SET, GET_SET = _SUBSYSTEM | 9, _SUBSYSTEM | 10
NEW_ELEMENT, GET_ELEMENT, DEL_ELEMENT = (_SUBSYSTEM | n for n in range(12, 15))
NEW_GENERATION, GET_GENERATION = _SUBSYSTEM | 15, _SUBSYSTEM | 16
GET_OBJECT = _SUBSYSTEM | 19
DESTROY_ELEMENT = _SUBSYSTEM | 30
ELEMENT_EVENTS = frozenset((NEW_ELEMENT, DEL_ELEMENT, DESTROY_ELEMENT))
HEADER_SIZE = 4

# The first attribute of every message.
OWNING_TABLE = 1
TABLE_FLAGS, TABLE_HANDLE = 2, 4
DORMANT, OWNED = 1, 2
CHAIN_NAME, CHAIN_HOOK, CHAIN_POLICY, CHAIN_TYPE = 3, 4, 5, 7
HOOK_NUMBER, HOOK_PRIORITY = 1, 2
RULE_CHAIN = 2
ELEMENTS_SET = 2
GENERATION_ID = 1
OBJECT_TYPE = 3
TRACKING_OBJECTS = 3, 5, 7, 9, 10  # helper, connlimit, timeout, expectation and synproxy

_HOOK_DEVICE, _HOOK_DEVICES, _DEVICE_PREFIX = 3, 4, 2
_VALUE, _VERDICT = 1, 2
_VERDICT_CODE, _VERDICT_CHAIN = 1, 2
_CODES = set(Code)

_EXPRESSIONS = "ct", "connlimit", "flow_offload", "masq", "nat", "redir", "synproxy", "tproxy"
# An expression's name is its first attribute, and so is that of an iptables match or target.
TRACKING = re.compile(
    b"|".join(re.escape(pack(1, name)) for name in (*_EXPRESSIONS, *connections.EXTENSIONS))
)


def header(family: int = 0) -> bytes:
    return bytes([family]).ljust(HEADER_SIZE, b"\0")


def number(found: Attributes, kind: int) -> int:
    """Netfilter's numbers are big-endian. One that is absent is 0."""
    return int.from_bytes(found.get(kind, b""), "big")


def name(value: bytes) -> str:
    """Two names that differ only in bytes that are not UTF-8 must stay two."""
    return value.partition(b"\0")[0].decode(errors="backslashreplace")


def value_in(data: bytes) -> bytes:
    return attributes(data).get(_VALUE, b"")


def verdict_in(data: bytes) -> Verdict | None:
    if (nested := attributes(data).get(_VERDICT)) is None:
        return None
    found = attributes(nested)
    code = int.from_bytes(found[_VERDICT_CODE], "big", signed=True)
    chain = name(found.get(_VERDICT_CHAIN, b""))
    return Verdict(Code(code) if code in _CODES else Code.OTHER, chain)


def devices(hook: Attributes) -> tuple[frozenset[str], tuple[str, ...]]:
    """The names that a hook is bound to, and the prefixes of its wildcards."""
    listed = list(attribute_list(hook.get(_HOOK_DEVICES, b"")))
    if not listed and _HOOK_DEVICE in hook:
        listed = [(0, hook[_HOOK_DEVICE])]
    names = [(kind, each.partition(b"\0")[0].decode(errors="replace")) for kind, each in listed]
    whole = frozenset(each for kind, each in names if kind != _DEVICE_PREFIX)
    return whole, tuple(each for kind, each in names if kind == _DEVICE_PREFIX)
