"""Follows every way through the chains, and lists the packets that end alike, first match first.

A step that ends a packet's way costs one entry. After any other step that only some packets match,
those go on apart from the rest, to the end. A jump that changes nothing is the exception: what
falls out of its chain is caught by the entries that follow.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fibmirror.firewall import cubes
from fibmirror.firewall.context import Context, Tracking
from fibmirror.firewall.cubes import MINOR_DOUBTS, OPAQUE, Cube, Field
from fibmirror.firewall.hooks import Crossing, PathLeg
from fibmirror.firewall.steps import Effect, RuleStep, StepResolver
from fibmirror.kernel.firewall import Fate, Ruling
from fibmirror.kernel.nftables import RuleId, Statement

# After so many entries for packets with no transport header, those are told apart by less.
_MOST_OPAQUE = 32
_RESTRICTIVE = Effect.DROP, Effect.NOTRACK


class Ending(NamedTuple):
    cube: Cube
    outcome: Ruling
    # The next three are only for a survey.
    sure: bool = True  # no packet of its cube gets past it
    stateful: bool = False
    statement: Statement | None = None


class _Caller(NamedTuple):
    steps: list[RuleStep]
    position: int
    caller: "_Caller | None"


@dataclass(slots=True)
class _Cursor:
    guard: Cube
    stage: int = -1
    at: Context | None = None
    steps: list[RuleStep] = field(default_factory=list)
    position: int = 0
    caller: _Caller | None = None
    until: _Caller | None = None  # where it may stop, if nothing has set it apart
    rules: tuple[RuleId, ...] = ()
    untracked: bool = False
    doomed: bool = False
    sure: bool = True

    def copy(self, guard: Cube) -> "_Cursor":
        way = self.stage, self.at, self.steps, self.position, self.caller
        return _Cursor(guard, *way, None, self.rules, self.untracked, self.doomed, self.sure)


class Walk:
    """In a *survey*, a packet goes on past a step that would punt it, as it does in Linux."""

    def __init__(
        self,
        resolver: StepResolver,
        stages: list[Crossing],
        budget: int,
        *,
        counting: bool = True,
        survey: bool = False,
    ) -> None:
        self.entries: list[Ending] = []
        self.exhausted = False
        self._resolver = resolver
        self._stages = stages
        self._budget = budget
        self._counting = counting and not survey
        self._survey = survey
        self._waiting: list[_Cursor] = []
        self._opaque: set[frozenset[object]] = set()

    def run(self, guard: Cube) -> "Walk":
        self._waiting.append(_Cursor(guard))
        while self._waiting:
            self._follow(self._waiting.pop())
            if self._budget < 0:
                self.entries.append(Ending(guard, Ruling(Fate.LEFT_OUT)))
                self.exhausted = True
                break
        return self

    def _follow(self, cursor: _Cursor) -> None:
        while self._budget >= 0:
            self._budget -= 1
            if cursor.position == len(cursor.steps):
                if not self._leave(cursor):
                    return
                continue
            step = cursor.steps[cursor.position]
            cursor.position += 1
            cube = cubes.both(cursor.guard, step.cube)
            if cube is None or (step.effect is Effect.COUNT and not self._counting):
                continue
            stage = self._stages[cursor.stage]
            doubt = step.doubt or (stage.doubt if step.effect in _RESTRICTIVE else "")
            effect = self._effect(cursor, step, doubt)
            if effect in (Effect.PUNT, Effect.ASK):
                self._hand_over(cursor, cube, step, effect)
                if cube is cursor.guard and not self._survey:
                    return
            elif cube is cursor.guard and not doubt:
                self._take(cursor, step, effect)
            else:
                some = cursor.copy(cube)
                some.sure &= not doubt
                self._take(some, step, effect)
                if effect is Effect.JUMP and some.rules is cursor.rules:
                    some.until = some.caller
                self._waiting += cursor, some
                return

    def _effect(self, cursor: _Cursor, step: RuleStep, doubt: str) -> Effect:
        at = cursor.at
        assert at
        if doubt and not self._survey:
            return Effect.PUNT
        if step.effect is not Effect.NOTRACK:
            return step.effect
        if cursor.untracked or at.family not in self._resolver.ruleset.tracked:
            return Effect.COUNT
        # After conntrack it still changes a packet that was found invalid.
        too_late = at.tracking is not Tracking.NOT_YET or at.beside_conntrack
        return Effect.PUNT if too_late else Effect.NOTRACK

    def _hand_over(self, cursor: _Cursor, cube: Cube, step: RuleStep, effect: Effect) -> None:
        rules = (step.rule,) if step.rule and step.doubt not in MINOR_DOUBTS else ()
        if step.doubt == OPAQUE and not self._survey:
            if len(self._opaque) >= _MOST_OPAQUE:
                cube = {x: cube[x] for x in (Field.IN, Field.OPAQUE, Field.PROTOCOL) if x in cube}
            if (key := frozenset(cube.items())) in self._opaque:
                return
            self._opaque.add(key)
        outcome = Ruling(Fate.ASK if effect is Effect.ASK else Fate.PUNT, rules)
        self.entries.append(Ending(cube, outcome, False, step.stateful, step.statement))

    def _take(self, cursor: _Cursor, step: RuleStep, effect: Effect) -> None:
        """Moves a cursor whose packets all match the step."""
        if self._survey and step.stateful:
            self.entries.append(Ending(cursor.guard, Ruling(Fate.PUNT), False, True))
        decides = effect in (Effect.ACCEPT, Effect.DROP)
        is_hit = decides or (step.counts and self._counting)
        if step.rule and is_hit and not cursor.doomed:
            cursor.rules, cursor.until = (*cursor.rules, step.rule), None
        if decides:
            cursor.doomed |= effect is Effect.DROP
            cursor.steps, cursor.position, cursor.caller, cursor.until = [], 0, None, None
        elif effect is Effect.FINISH:
            cursor.steps, cursor.position, cursor.stage = [], 0, len(self._stages) - 1
        elif effect is Effect.NOTRACK:
            cursor.untracked, cursor.until = True, None
        elif effect is Effect.RETURN:
            cursor.position = len(cursor.steps)
        elif step.callee:
            assert cursor.at
            if effect is Effect.JUMP:
                cursor.caller = _Caller(cursor.steps, cursor.position, cursor.caller)
            cursor.steps, cursor.position = self._resolver.steps(step.callee, cursor.at), 0

    def _leave(self, cursor: _Cursor) -> bool:
        """Goes on from the end of a chain. False if the cursor is done."""
        if cursor.caller:
            if cursor.caller is cursor.until:
                return False
            cursor.steps, cursor.position, cursor.caller = cursor.caller
            return True
        is_last = cursor.stage + 1 == len(self._stages)
        if is_last or (cursor.doomed and not self._stages[cursor.stage].tied):
            outcome = Ruling(Fate.DROP if cursor.doomed else Fate.ACCEPT, cursor.rules)
            self.entries.append(Ending(cursor.guard, outcome, cursor.sure))
            return False
        cursor.stage += 1
        stage = self._stages[cursor.stage]
        cursor.at, cursor.steps, cursor.position = stage.at, stage.steps, 0
        if cursor.untracked:
            cursor.at = replace(stage.at, tracking=Tracking.UNTRACKED)
            cursor.steps = [] if stage.leg is PathLeg.CONNTRACK else stage.steps
        return True
