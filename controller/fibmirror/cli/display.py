"""Formats the API's answers as text."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fibmirror.process import terminal

Answer = dict[str, Any]


def show(answer: Answer, as_json: bool, lines: Callable[[Answer], Iterator[str]]) -> None:
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        write(lines(answer))


def write(lines: Iterable[str]) -> None:
    print("\n".join(map(terminal.escape, lines)))


def changes(answer: Answer) -> Iterator[str]:
    yield from answer["changes"] or ["nothing changed"]
    yield from (f"left {each}" for each in answer.get("left", ()))
    if answer.get("waiting_for"):
        yield f"the kernel has it, and the data plane is waiting for {answer['waiting_for']}"


def would_change(answer: Answer) -> Iterator[str]:
    yield from [f"would have {each}" for each in answer["changes"]] or ["nothing would change"]


def _counts(by_name: dict[str, int]) -> str:
    ranked = sorted(by_name.items(), key=lambda item: -item[1])
    return f" ({', '.join(f'{name} {count:,}' for name, count in ranked)})" if ranked else ""


def status(answer: Answer) -> Iterator[str]:
    routes, packets = answer["routes"], answer["packets"]
    state = "in sync" if answer["in_sync"] else f"waiting for {answer['waiting_for']}"
    yield f"target   {answer['target']}, {state}"
    for port in answer["ports"]:
        detail = f"port {port['number']}" if "number" in port else port["mode"] or "not attached"
        yield f"port     {port['name']}: {'up' if port['up'] else 'down'}, {detail}"
        if lost := port.get("lost"):
            yield f"         {sum(lost.values()):,} frames lost on the way out{_counts(lost)}"
    yield (
        f"routes   {routes['total']:,}: {routes['offloaded']:,} offloaded, "
        f"{routes['punted']:,} punted{_counts(routes['punted_by_reason'])}"
    )
    if packets:
        yield f"packets  {packets['forwarded']:,} forwarded"
        for verdict in ("punted", "dropped"):
            by_reason = packets[verdict]
            yield f"         {sum(by_reason.values()):,} {verdict}{_counts(by_reason)}"
    tables = [each for each in answer["tables"].items() if each[1]["used"] or each[1]["left_out"]]
    for position, (name, use) in enumerate(tables):
        capacity = "" if use["capacity"] is None else f" of {use['capacity']:,}"
        left_out = f", {use['left_out']:,} left out" if use["left_out"] else ""
        plain = f", compressed from {use['uncompressed']:,}" if "uncompressed" in use else ""
        yield f"{'' if position else 'tables':9}{name} {use['used']:,}{capacity}{left_out}{plain}"
    for family, found in answer["multipath_hash"].items():
        if found["seeded"]:
            yield f"hash     {family}: {found['detail']}"
    for warning in answer["warnings"]:
        yield f"warning  {warning}"
    for alert in answer["alerts"]:
        yield f"alert    {alert['finding']}"
        yield f"         remedy: {alert['remedy']}"


def verify(answer: Answer) -> Iterator[str]:
    for each in answer["differences"]:
        yield f"{each['entry']}: expected {each['expected']}, found {each['found']}"
    if answer["clean"]:
        yield f"clean: the device matches the kernel in all {answer['entries']:,} entries"
    else:
        yield f"drift: {answer['drift']:,} differences; the next audit, or a restart, repairs them"


def lookup(answer: Answer) -> Iterator[str]:
    linux, plane = answer["linux"], answer["data_plane"]
    sender = f" from {answer['source']}" if answer["source"] else ""
    yield f"packet to {answer['destination']}{sender}"
    yield "linux"
    route = f" {linux['route']} in table {table_name(linux['table'])}" if "route" in linux else ""
    yield _line(1, "route", linux["type"] + route)
    for each in linux["hops"]:
        yield _line(1, "hop", hop(each) + (f", {each['share']:.0%}" if each["share"] < 1 else ""))
    yield "data plane"
    yield from (_line(1, step["stage"], step["detail"]) for step in plane["steps"])
    for branch in plane["hops"]:
        depth = 1 if len(plane["hops"]) == 1 else 2
        if depth == 2:
            yield f"  {branch['share']:.0%} of flows"
        yield from (_line(depth, step["stage"], step["detail"]) for step in branch["steps"])
        if "reason" in branch:
            yield _line(depth, "verdict", "{verdict} ({reason}): {meaning}".format(**branch))
        else:
            yield _line(depth, "verdict", f"forward {hop(branch)}")


def _line(depth: int, name: str, text: str) -> str:
    return f"{'  ' * depth + name:14}{text}"


def table_name(number: int) -> str:
    return {254: "main", 255: "local"}.get(number, str(number))


def hop(shown: Answer) -> str:
    """Much as `ip route` writes one."""
    words = [shown.get("mode") or shown.get("behaviour") or "encap"] if "encap" in shown else []
    words += [f"segs {','.join(shown['segments'])}"] if "segments" in shown else []
    labels = {"behaviour_via": "nh", "lookup_table": "table", "flavour": "flavour"}
    for key in (*labels, "via", "dev"):
        words += [f"{labels.get(key, key)} {shown[key]}"] if key in shown else []
    return " ".join(words)


def findings(answer: Answer) -> Iterator[str]:
    for each in answer["findings"]:
        yield f"{each['level']:8}{each['finding']}"
        if each["remedy"]:
            yield f"{'':8}remedy: {each['remedy']}"
