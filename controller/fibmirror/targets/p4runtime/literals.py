"""Parses the values and matches of an entries file. A bad one raises ValueError."""

import ipaddress
import json
import re
from typing import Any

from finsy.proto import p4i

from fibmirror.targets.p4runtime.matches import EXACT, LPM, TERNARY, Part

_FORMS = {
    LPM: '[value, length] or "address/length"',
    TERNARY: '[value, mask], "address/length" or one value',
    p4i.MatchField.RANGE: "[low, high] or one value",
}


def value(name: str, bits: int, given: Any) -> int:
    if isinstance(given, list) and len(given) == 1:
        given = given[0]
    number, width = _parse(given)
    shown = json.dumps(given)[:60]
    if number is None:
        raise ValueError(f"{name}: {shown} is not a whole number, an IP address or a MAC")
    if width not in (0, bits) or not 0 <= number < 1 << bits:
        raise ValueError(f"{name} has {bits} bits, which {shown} does not fit")
    return number


def _parse(given: Any) -> tuple[int | None, int]:
    """The number, and for an address its width."""
    if isinstance(given, int) or (isinstance(given, float) and _is_exact(given)):
        return int(given), 0
    if not isinstance(given, str):
        return None, 0
    text = given.strip().lower()
    if re.fullmatch(r"[0-9]{1,60}|0x[0-9a-f]+", text):
        return int(text, 16 if "x" in text else 10), 0
    if re.fullmatch(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}", text):
        return int(re.sub("[:-]", "", text), 16), 48
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None, 0
    return int(address), address.max_prefixlen


def _is_exact(number: float) -> bool:
    return number.is_integer() and abs(number) < 1 << 53


def match(field: p4i.MatchField, given: Any) -> Part:
    name, bits, kind = field.name, field.bitwidth, field.match_type
    ones = (1 << bits) - 1
    slashed = isinstance(given, str) and "/" in given and kind in (LPM, TERNARY)
    parts = given.split("/") if slashed else given if isinstance(given, list) else [given]
    if len(parts) not in ((1, 2) if kind in _FORMS else (1,)):
        raise ValueError(f"{name} takes {_FORMS.get(kind, 'one value')}")
    first = value(name, bits, parts[0])
    if kind == EXACT:
        return first
    if kind == p4i.MatchField.RANGE:
        if (last := value(name, bits, parts[-1])) < first:
            raise ValueError(f"{name}: the range from {first} to {last} is empty")
        return first, last
    if len(parts) == 1:
        return first, ones
    if slashed or kind == LPM:
        if (length := value(f"the prefix length of {name}", 16, parts[1])) > bits:
            raise ValueError(f"{name} has {bits} bits, so its prefix length cannot be {length}")
        mask = ones ^ ones >> length
    else:
        mask = value(name, bits, parts[1])
    if first & ~mask:
        raise ValueError(f"{name}: {json.dumps(given)} has bits set outside its mask; clear them")
    return first, mask
