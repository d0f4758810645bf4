"""Implements the verbs that write. Flags are named as the API's fields, and the API checks them."""

import re
from collections.abc import Callable
from itertools import zip_longest
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fibmirror.api.client import Client
from fibmirror.cli import display
from fibmirror.cli.flags import Api, Json, Table, in_path, segment_list
from fibmirror.errors import FibmirrorError

Destination = Annotated[str, Argument(metavar="PREFIX")]
Id = Annotated[int, Argument(metavar="ID")]
Via = Annotated[str | None, Option(metavar="ADDRESS")]
Dev = Annotated[str | None, Option(metavar="LINK")]
Number = Annotated[int | None, Option(metavar="N")]
Source = Annotated[str | None, Option("--from", metavar="PREFIX", help="IPv6 only.")]
Segments = Annotated[str | None, Option("--segs", metavar="S1,S2", help="In the order visited.")]
Mode = Annotated[str | None, Option(metavar="encap|encap.red|inline")]
NeededDev = Annotated[str, Option(metavar="LINK")]

# The API's fields whose flags are spelt otherwise, where one of its errors names them.
_FLAGS = {
    "segments": "--segs",
    "source": "--from",
    "lookup_table": "--lookup-table",
    "block_bits": "--block-bits",
    "function_bits": "--function-bits",
}
_FIELD = re.compile(rf"(^|; |needs |takes no )({'|'.join(_FLAGS)})(?:\[\d+\])?(?=:|$)")


def _call(method: str, path: str, as_json: bool, api: str | None, **request: Any) -> None:
    try:
        answer = Client(api).call(method, path, **request)
    except FibmirrorError as error:
        raise FibmirrorError(_FIELD.sub(lambda m: m[1] + _FLAGS[m[2]], str(error))) from None
    display.show(answer, as_json, display.changes)
    raise Exit(int("left" in answer and not answer["changed"]))


def _put(objects: str, flags: dict[str, Any]) -> None:
    body = {**flags, "segments": segment_list(flags.get("segments"))}
    as_json, api = body.pop("as_json"), body.pop("api")
    given = {name: value for name, value in body.items() if value is not None}
    _call("PUT", objects, as_json, api, body=given)


def _delete(path: str, as_json: bool, api: str | None, **key: Any) -> None:
    _call("DELETE", path, as_json, api, **key)


def _prefix(destination: str, *addresses: str | None) -> str:
    """As for `ip route`, `default` is IPv4 unless another address of the command is IPv6."""
    if destination != "default":
        return destination
    return "::/0" if any(":" in (each or "") for each in addresses) else "0.0.0.0/0"


def _hops(vias: list[str], devs: list[str]) -> dict[str, Any]:
    if len(devs) == 1:
        devs = devs * max(len(vias), 1)
    if vias and devs and len(vias) != len(devs):
        raise FibmirrorError("give one --dev for each --via, or one for all, or none")
    hops = [{"via": via, "dev": dev} for via, dev in zip_longest(vias, devs)]
    return hops[0] if len(hops) == 1 else {"hops": hops}


def add_route(
    destination: Destination,
    via: Annotated[list[str] | None, Option(metavar="ADDRESS", help="Repeat it for ECMP.")] = None,
    dev: Annotated[
        list[str] | None, Option(metavar="LINK", help="One for each --via, or one for all.")
    ] = None,
    nexthop: Annotated[int | None, Option(metavar="ID", help="A nexthop or a group.")] = None,
    type: Annotated[str | None, Option(metavar="blackhole|unreachable|prohibit|throw")] = None,
    source: Source = None,
    table: Table = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a static route, or replace one."""
    destination = _prefix(destination, source, *via or ())
    _put("routes", {**locals(), "via": None, "dev": None, **_hops(via or [], dev or [])})


def add_policy(
    destination: Destination,
    segments: Annotated[str, Option("--segs", metavar="S1,S2", help="In the order visited.")],
    dev: NeededDev,
    mode: Mode = None,
    table: Table = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a route with `encap seg6`, or replace one."""
    destination = _prefix(destination)
    _put("policies", locals())


def add_sid(
    sid: Destination,
    behaviour: Annotated[str, Argument(help="End, End.X, End.DT46 and so on.")],
    dev: NeededDev,
    via: Via = None,
    lookup_table: Table = None,
    segments: Segments = None,
    flavour: Annotated[str | None, Option(metavar="psp|next-csid")] = None,
    block_bits: Number = None,
    function_bits: Number = None,
    table: Table = None,
    metric: Number = None,
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Add a route with `encap seg6local`, or replace one."""
    _put("sids", locals())


def route_deletion(objects: str) -> Callable[..., None]:
    def command(
        destination: Destination,
        source: Source = None,
        table: Table = None,
        metric: Number = None,
        as_json: Json = False,
        api: Api = None,
    ) -> None:
        """Delete it, if it is static. Exit 1 if only other routes to that prefix are there."""
        key = {"source": source, "table": table, "metric": metric}
        _delete(objects, as_json, api, destination=_prefix(destination, source), **key)

    return command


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


def nexthop_deletion(objects: str) -> Callable[..., None]:
    def command(id: Id, as_json: Json = False, api: Api = None) -> None:
        """Delete it, and the static routes that use it."""
        _delete(f"{objects}/{id}", as_json, api)

    return command


def delete_tenant(name: str, as_json: Json = False, api: Api = None) -> None:
    """Remove a tenant's SID, VLAN, routes and VRF."""
    _delete(f"tenants/{in_path('tenant', name)}", as_json, api)


def set_carrier(
    name: str,
    state: Annotated[str, Argument(metavar="up|down")],
    as_json: Json = False,
    api: Api = None,
) -> None:
    """Report the link state of a P4 port, for a switch that cannot."""
    if state not in ("up", "down"):
        raise FibmirrorError(f"{state!r} is not a state of carrier; write up or down")
    _call("PUT", f"ports/{in_path('port', name)}/carrier", as_json, api, body={"up": state == "up"})
