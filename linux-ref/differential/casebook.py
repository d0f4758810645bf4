"""The written cases in cases/, each a script under a line `case NAME`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from differential import needs, script
from differential.difference import Difference
from differential.pair import Subject
from differential.player import Player
from differential.script import BadScript, Script

FOLDER = Path(__file__).with_name("cases")
PASSED, LACKS = "passed", "this kernel lacks "


@cache
def load() -> dict[str, Script]:
    """Cases that can share routers come one after another."""
    cases = {}
    for path in sorted(FOLDER.glob("*.txt")):
        _, *parts = re.split(r"^case (\w+)$", path.read_text(), flags=re.M)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            if f"{path.stem}/{name}" in cases:
                raise BadScript(f"{path.name} has two cases named {name}")
            cases[f"{path.stem}/{name}"] = script.parse(text)
    return dict(sorted(cases.items(), key=lambda c: (repr(c[1].setup), not c[1].fresh)))


def names(target: str | None) -> list[str]:
    return [name for name, case in load().items() if target in (None, *case.targets)]


def lacking(name: str) -> list[str]:
    return sorted(needs.of(load()[name]) - needs.met())


def run(subject: Subject, chosen: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each case's name with PASSED, with LACKS and the features, or with what went wrong."""
    with Player(subject) as player:
        for name in chosen:
            try:
                if missing := lacking(name):
                    yield name, LACKS + ", ".join(missing)
                else:
                    player.play(load()[name], strict=True)
                    yield name, PASSED
            except (Difference, BadScript) as error:
                yield name, str(error)
