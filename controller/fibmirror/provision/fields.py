"""Validates the fields of requests and files. Addresses are kept in canonical form."""

import re
import socket
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from fibmirror.errors import unknown
from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix

MAX_SEGMENTS = 16
MAX_HOPS = 128
MAX_BATCH = 10_000
MAX_U32 = (1 << 32) - 1
_LONGEST_QUOTED = 300
_NO_BODY = "the request has no body; send a JSON object, as /docs shows"


def up_to(most: int) -> Any:
    """For a list. Checking stops at its first bad item, since each error costs a kilobyte."""
    return Field(max_length=most, fail_fast=True)


def packed(text: str) -> bytes:
    try:
        return socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)
    except (OSError, ValueError):
        raise ValueError(f"{text!r} is not an IPv4 or IPv6 address") from None


def with_length(text: str) -> Prefix:
    """An address and its length, which is the whole address if none is given."""
    host, slash, length = text.partition("/")
    address = packed(host)
    if not slash:
        return prefix.host(address)
    if not (re.fullmatch("[0-9]{1,3}", length) and int(length) <= 8 * len(address)):
        raise ValueError(f"{text!r} needs a length from 0 to {8 * len(address)}")
    return address + bytes((int(length),))


def _address(text: str) -> str:
    return prefix.show_address(packed(text))


def _network(text: str) -> str:
    given = with_length(text)
    if given != (meant := prefix.make(given[:-1], given[-1])):
        raise ValueError(f"{text!r} has host bits set; write {prefix.show(meant)}")
    return prefix.show(given)


def _interface_address(text: str) -> str:
    if "/" not in text:
        raise ValueError(f"{text!r} needs a length, as in 10.1.0.1/24")
    return prefix.show(with_length(text))


def _ipv6(text: str) -> str:
    if ":" not in text:
        raise ValueError(f"{text!r} is not IPv6")
    return text


def _link_name(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,15}", text) or re.search(r"[/:%]|^\.\.?$|^(all|default)$", text):
        raise ValueError(f"{text!r} cannot name a link; use up to 15 letters, digits, '.' and '-'")
    return text


Address = Annotated[str, AfterValidator(_address), Field(examples=["10.0.2.2"])]
Ipv6Address = Annotated[Address, AfterValidator(_ipv6), Field(examples=["fc00:2::100"])]
Network = Annotated[str, AfterValidator(_network), Field(examples=["198.51.100.0/24"])]
Ipv6Network = Annotated[Network, AfterValidator(_ipv6), Field(examples=["fc00:1::100/128"])]
InterfaceAddress = Annotated[
    str, AfterValidator(_interface_address), Field(examples=["10.1.0.1/24"])
]
LinkName = Annotated[str, AfterValidator(_link_name), Field(examples=["eth0"])]
Id = Annotated[int, Field(ge=1, le=MAX_U32)]
Segments = Annotated[
    list[Ipv6Address],
    up_to(MAX_SEGMENTS),
    Field(min_length=1, description="In the order that they are visited."),
]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key here", str(key)[:_LONGEST_QUOTED], cls.model_fields))
        return given


def explain(errors: Any) -> str:
    """Pydantic's errors as one line, which names the place of the first few."""
    lines = []
    for error in list(errors)[:3]:
        if error["type"] == "json_invalid":
            return f"the body is not JSON: {error['ctx']['error']}, at character {error['loc'][-1]}"
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        place = re.sub(r"^\.(body|query|path)\b", "", "".join(steps)).lstrip(".")
        cause = error["msg"].removeprefix("Value error, ")
        if len(cause) > 2 * _LONGEST_QUOTED:
            cause = f"{cause[:_LONGEST_QUOTED]}...{cause[-_LONGEST_QUOTED:]}"
        if error["type"] in ("int_type", "bool_type") and isinstance(error.get("input"), str):
            cause += ", without quotes"
        if error["type"] == "missing":
            lines.append(f"{place} is missing" if place else _NO_BODY)
        else:
            lines.append(f"{place}: {cause}" if place else cause)
    return "; ".join(lines)
