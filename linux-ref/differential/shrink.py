"""Cuts a failing script down to the few lines that matter."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from differential.compare import PacketDivergence
from differential.divergence import Divergence
from differential.pair import FEW_DRAWS
from differential.player import Player
from differential.script import Command, Script, SendStep, Step

T = TypeVar("T")


def minimise(items: list[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Delta debugging: drops ever smaller runs of items, until no single one can go."""
    size = max(len(items) // 2, 1)
    while True:
        length = len(items)
        # From the end, so that a line goes before the lines that it depends on.
        for end in range(length, 0, -size):
            candidate = items[: max(end - size, 0)] + items[end:]
            if fails(candidate):
                items = candidate
        if size == 1 and len(items) == length:
            return items
        size = max(min(size, len(items)) // 2, 1)


def shrink(
    player: Player, script: Script, fault: Divergence, seconds: float
) -> tuple[Script, Divergence | None]:
    """The shortest script found in the time, and the fault that it gives on new routers.

    Where that is None, the fault depends on timing or on what ran before the script.
    """
    deadline = time.monotonic() + seconds

    def fault_of(steps: list[Step], fresh: bool) -> Divergence | None:
        try:
            player.play(replace(script, steps=steps, fresh=fresh))
        except Divergence as found:
            return found if found.kind == fault.kind else None
        return None

    def attempt(fresh: bool) -> list[Step]:
        def fails(steps: list[Step]) -> bool:
            return time.monotonic() < deadline and fault_of(steps, fresh) is not None

        steps = script.steps
        guess = next(filter(fails, _guesses(steps, fault)), None)
        if guess is None:
            return steps
        return _simplify_packets(minimise(guess, fails), fails)

    if seconds <= 0:
        return script, fault
    draws = player.draws
    # Resetting routers is much faster than making them, but does not undo everything.
    for fresh in (False, True):
        player.draws, player.verifies = FEW_DRAWS, fault.kind == "verify"
        try:
            steps = attempt(fresh)
        finally:
            player.draws, player.verifies = draws, True
        confirmed = fault_of(steps, fresh=True)
        if confirmed and (fresh or steps != script.steps):
            return replace(script, steps=steps, fresh=False), confirmed
    return script, None


def _guesses(steps: list[Step], fault: Divergence) -> Iterator[list[Step]]:
    """Big cuts that usually keep the fault, boldest first."""
    if isinstance(fault, PacketDivergence) and fault.send in steps:
        last, family = fault.send, fault.send.probe.family
        head = steps[: steps.index(last)]
        commands = [step for step in head if isinstance(step, Command)]
        other_family = tuple(f"ip -{10 - family} {what}" for what in ("route", "rule"))
        yield [*(step for step in commands if not step.line.startswith(other_family)), last]
        yield [*commands, last]
        yield [*head, last]
    else:
        yield [step for step in steps if not isinstance(step, SendStep)]
    yield steps


def _simplify_packets(steps: list[Step], fails: Callable[[list[Step]], bool]) -> list[Step]:
    for index, step in enumerate(steps):
        if isinstance(step, SendStep):
            for probe in step.probe.simpler():
                candidate = [*steps[:index], replace(step, probe=probe), *steps[index + 1 :]]
                if fails(candidate):
                    return _simplify_packets(candidate, fails)
    return steps
