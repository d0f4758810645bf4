"""Checks multipath proportions, and which flows stay together or stay put."""

import ipaddress
import math
from collections import Counter
from dataclasses import replace

from differential.compare import compare
from differential.divergence import Divergence
from differential.outcome import Outcome
from differential.pair import Pair
from differential.path_changes import error_about_reply
from differential.probe import Probe
from differential.script import SendStep, SpreadStep

# Enough flows to tell weights 1:3 from 2:4.
FLOWS = 2000
FLOWS_EVENLY_SHARED, FLOWS_ON_ONE_PATH = 400, 48
# fibmirror may round weights by a point. Beyond that, chance gets 4.5 standard deviations.
_ROUNDING, _DEVIATIONS = 0.01, 4.5
_DISTINCT_LABELS, _FLOWS_SENT_AGAIN = 0.9, 8
# A lookup costs far more than a packet, and its answer lists every hop for any of the flows.
_FLOWS_LOOKED_UP = 8

# The way out of each flow, on plain Linux and under fibmirror.
Paths = tuple[list[str], list[str]]
_NAMES = ("Linux", "the router under fibmirror")


def spread(pair: Pair, step: SpreadStep, before: Paths | None) -> Paths:
    flows = [_flow(step.probe, step.vary, n) for n in range(_flow_count(step))]
    paths = _paths(pair, step, flows)
    for name, taken in zip(_NAMES, paths, strict=True):
        if step.pinned and (name == _NAMES[0] or not pair.target):
            continue
        if (step.followed or step.as_linux) and not step.shares:
            if len(set(taken)) < 2:
                raise Divergence("shares", f"{step}\n  on {name}, all flows went {taken[0]}")
        elif problem := wrong_shares(taken, dict(step.shares)):
            raise Divergence("shares", f"{step}\n  on {name}, {problem}")
    if step.as_linux and paths[0] != paths[1]:
        raise Divergence("shares", f"{step}\n  {_differing(*paths)} flows left Linux's path")
    if step.followed:
        errors = _paths(pair, step, list(map(error_about_reply, flows)))
        for name, own, followed in zip(_NAMES, paths, errors, strict=True):
            if strays := _differing(own, followed):
                raise Divergence("shares", f"{step}\n  on {name}, {strays} errors left their flow")
    if step.probe.fragment:
        rest = _paths(pair, step, [replace(flow, fragment="later") for flow in flows])
        # Linux itself parts them under hash policy 1 in some versions, so it is not asked.
        if rest[1] != paths[1]:
            raise Divergence("shares", f"{step}\n  the fragments of a datagram took two paths")
    if step.moves is not None:
        if before is None:
            raise Divergence("shares", f"{step}\n  no earlier spread to compare with")
        for name, old, new in zip(_NAMES, before, paths, strict=True):
            moves = {f"{a}>{b}" for a, b in zip(old, new, strict=False) if a != b}
            if moves - set(step.moves):
                raise Divergence("shares", f"{step}\n  on {name}, flows moved {sorted(moves)}")
    return paths


def wrong_shares(taken: list[str], shares: dict[str, float]) -> str | None:
    """With no shares given, all flows must take one path."""
    counts = Counter(taken)
    if not shares:
        return None if len(counts) == 1 else f"the flows went {dict(counts)}"
    for path in {*counts, *shares}:
        share = shares.get(path, 0)
        slack = _ROUNDING + _DEVIATIONS * math.sqrt(share * (1 - share) / len(taken))
        if not share or not counts[path] or abs(counts[path] / len(taken) - share) > slack:
            return f"the flows went {dict(counts)}"
    return None


def _differing(some: list[str], others: list[str]) -> int:
    return sum(one != other for one, other in zip(some, others, strict=True))


def _flow_count(step: SpreadStep) -> int:
    """Only uneven shares need many. An even split is there to show that every hop is used."""
    if len(step.shares) < 2:
        return FLOWS_ON_ONE_PATH
    return FLOWS if len({share for _, share in step.shares}) > 1 else FLOWS_EVENLY_SHARED


def _paths(pair: Pair, step: SpreadStep, flows: list[Probe]) -> Paths:
    both = compare(pair, [SendStep(flow, step.who) for flow in flows], lookups=_FLOWS_LOOKED_UP)
    if pair.hashes_labels:
        _check_labels(pair, step, [other for _, other in both])
    return [linux.words() for linux, _ in both], [other.words() for _, other in both]


def _check_labels(pair: Pair, step: SpreadStep, outcomes: list[Outcome]) -> None:
    """A hashed label cannot be compared with Linux's. It must tell flows apart, and only flows."""

    def labels(seen: list[Outcome]) -> list[int]:
        return [f.label for each in seen for f in each.frames if f.was_encapsulated(each.probe)]

    first = labels(outcomes)
    if len(set(first)) < _DISTINCT_LABELS * len(first):
        problem = f"{len(first)} flows got {len(set(first))} labels"
        raise Divergence("labels", f"{step}\n  {problem}")
    few = outcomes[:_FLOWS_SENT_AGAIN]
    again = compare(pair, [SendStep(replace(seen.probe, size=200), step.who) for seen in few])
    if labels([other for _, other in again]) != labels(few):
        raise Divergence("labels", f"{step}\n  two packets of a flow got different labels")


def _flow(probe: Probe, vary: str, number: int) -> Probe:
    if vary.startswith("inner-") and probe.inner:
        return replace(probe, inner=_flow(probe.inner, vary.removeprefix("inner-"), number))
    if vary == "ends":
        return _flow(_flow(probe, "from", number), "to", number)
    if vary == "from":
        return replace(probe, source=str(ipaddress.ip_address(probe.sender) + number))
    if vary == "to":
        return replace(probe, to=str(ipaddress.ip_address(probe.to) + number))
    if vary == "sport":
        return replace(probe, sport=probe.sport + number)
    return replace(probe, label=probe.label + number)
