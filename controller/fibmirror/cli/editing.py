"""The verbs that write. Flags are named as the API's fields, and the API checks them."""

from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from fibmirror.api.client import Client
from fibmirror.cli import display
from fibmirror.cli.flags import Api, Json, segment_list
from fibmirror.errors import FibmirrorError

Destination = Annotated[str, Argument(metavar="PREFIX")]
Id = Annotated[int, Argument(metavar="ID")]
Via = Annotated[str | None, Option(metavar="ADDRESS")]
Dev = Annotated[str | None, Option(metavar="LINK")]
Number = Annotated[int | None, Option(metavar="N")]
Source = Annotated[str | None, Option("--from", metavar="PREFIX", help="IPv6 only.")]
Segments = Annotated[str | None, Option("--segs", metavar="S1,S2", help="In the order visited.")]
Mode = Annotated[str | None, Option(metavar="encap|encap.red|inline")]


def _put(objects: str, flags: dict[str, Any]) -> None:
    body = {**flags, "segments": segment_list(flags.get("segments"))}
    as_json, api = body.pop("as_json"), body.pop("api")
    given = {name: value for name, value in body.items() if value is not None}
    display.show(Client(api).call("PUT", objects, given), as_json, display.changes)


def _delete(path: str, as_json: bool, api: str | None, **key: Any) -> None:
    display.show(Client(api).call("DELETE", path, **key), as_json, display.changes)


def add_route(
    destination: Destination,
    via: Via = None,
    dev: Dev = None,
    nexthop: Annotated[int | None, Option(metavar="ID", help="A nexthop or a group.")] = None,
    type: Annotated[str | None, Option(metavar="blackhole|unreachable|prohibit|throw")] = None,
    source: Source = None,
    table: Number = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a static route, or replace one."""
    _put("routes", locals())


def add_policy(
    destination: Destination,
    segments: Segments = None,
    dev: Dev = None,
    mode: Mode = None,
    table: Number = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a route with `encap seg6`, or replace one."""
    _put("policies", locals())


def add_sid(
    sid: Destination,
    behaviour: Annotated[str, Argument(help="End, End.X, End.DT46 and so on.")],
    dev: Dev = None,
    via: Via = None,
    lookup_table: Number = None,
    segments: Segments = None,
    flavour: Annotated[str | None, Option(metavar="psp|next-csid")] = None,
    block_bits: Number = None,
    function_bits: Number = None,
    table: Number = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a route with `encap seg6local`, or replace one."""
    _put("sids", locals())


def delete_route(
    destination: Destination,
    source: Source = None,
    table: Number = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Delete it, if it is there and is static."""
    _delete("routes", **locals())


def add_nexthop(
    id: Id,
    via: Via = None,
    dev: Dev = None,
    blackhole: Annotated[bool, Option("--blackhole")] = False,
    family: Annotated[str | None, Option(metavar="ipv4|ipv6", help="If it has no --via.")] = None,
    segments: Segments = None,
    mode: Mode = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a nexthop, or replace one."""
    _put("nexthops", locals())


def add_group(
    id: Id,
    members: Annotated[list[str], Argument(metavar="ID[,WEIGHT]...")],
    buckets: Annotated[int | None, Option(metavar="N", help="Make it resilient.")] = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a group, or replace one."""
    _put("groups", {**locals(), "members": list(map(_member, members))})


def _member(text: str) -> dict[str, int]:
    number, _, weight = text.partition(",")
    try:
        return {"id": int(number), "weight": int(weight or 1)}
    except ValueError:
        raise FibmirrorError(f"{text!r} is not a member; write ID or ID,WEIGHT") from None


def delete_nexthop(id: Id, as_json: Json = False, api: Api = None) -> None:
    """Delete it, and the routes that use it."""
    _delete(f"nexthops/{id}", as_json, api)


def delete_tenant(name: str, as_json: Json = False, api: Api = None) -> None:
    """Remove a tenant's SID, VLAN, routes and VRF."""
    _delete(f"tenants/{quote(name, '')}", as_json, api)


def set_carrier(
    name: str,
    state: Annotated[str, Argument(metavar="up|down")],
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Report the link state of a P4 port, for a switch that cannot."""
    if state not in ("up", "down"):
        raise FibmirrorError(f"{state!r} is not a state of carrier; write up or down")
    _put(f"ports/{quote(name, '')}/carrier", {"up": state == "up", "as_json": as_json, "api": api})
