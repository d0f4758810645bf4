"""The API's answers as text for people."""

import json
from collections.abc import Callable, Iterator
from typing import Any

Answer = dict[str, Any]


def show(answer: Answer, as_json: bool, lines: Callable[[Answer], Iterator[str]]) -> None:
    print(json.dumps(answer, indent=2) if as_json else "\n".join(lines(answer)))


def changes(answer: Answer) -> Iterator[str]:
    yield from answer["changes"] or ["nothing changed"]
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
    yield (
        f"routes   {routes['total']:,}: {routes['offloaded']:,} offloaded, "
        f"{routes['punted']:,} punted{_counts(routes['punted_by_reason'])}"
    )
    if packets:
        yield f"packets  {packets['forwarded']:,} forwarded"
        for fate in ("punted", "dropped"):
            yield f"         {sum(packets[fate].values()):,} {fate}{_counts(packets[fate])}"
    for warning in answer["warnings"]:
        yield f"warning  {warning}"


def verify(answer: Answer) -> Iterator[str]:
    for each in answer["differences"]:
        yield f"{each['entry']}: expected {each['expected']}, found {each['found']}"
    if answer["clean"]:
        yield f"clean: the device matches the kernel in all {answer['entries']:,} entries"
    else:
        yield f"drift: {answer['drift']:,} differences; restart `fibmirror run` to refill"


def lookup(answer: Answer) -> Iterator[str]:
    linux, plane = answer["linux"], answer["data_plane"]
    if answer["source"]:
        yield f"from        {answer['source']}"
    yield f"linux       {linux['type']}{_route(linux)}"
    yield from _hops(linux["hops"])
    yield f"data plane  in on {plane['iif']}{_route(plane)}"
    yield from _hops(plane["hops"])


def _route(side: Answer) -> str:
    return f", route {side['route']} in table {side['table']}" if side.get("route") else ""


def _hops(hops: list[Answer]) -> Iterator[str]:
    for hop in hops:
        words = [f"{hop['share']:.0%}"] if len(hops) > 1 else []
        if "verdict" in hop:
            words.append(hop["verdict"] + (f" ({hop['reason']})" if "reason" in hop else ""))
        words += [f"{name} {hop[name]}" for name in ("via", "dev", "mac") if hop.get(name)]
        yield " " * 12 + " ".join(words)
