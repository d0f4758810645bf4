"""Loads and plays the written cases in cases/, each a script under a line `case NAME`.

Lines under `part NAME` are no case. They stand in for `use NAME` further down the file.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from differential import needs, script
from differential.divergence import Divergence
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
        for name, text in split(path.read_text()):
            if f"{path.stem}/{name}" in cases:
                raise BadScript(f"{path.name} has two cases named {name}")
            cases[f"{path.stem}/{name}"] = script.parse(text)
    return dict(sorted(cases.items(), key=lambda c: (repr(c[1].setup), not c[1].fresh)))


def split(text: str) -> Iterator[tuple[str, str]]:
    """The name and the script of each case in a file's text."""
    parts: dict[str, str] = {}

    def part(line: re.Match[str]) -> str:
        if line[1] not in parts:
            raise BadScript(f"{line[0]}: no part above has that name")
        return parts[line[1]]

    _, *pieces = re.split(r"^(case|part) (\w+)$", text, flags=re.M)
    for kind, name, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        whole = re.sub(r"^use (\w+)$", part, body, flags=re.M)
        if kind == "part":
            parts[name] = whole
        else:
            yield name, whole


def names(target: str | None) -> list[str]:
    return [name for name, case in load().items() if target in (None, *case.targets)]


def lacking(name: str) -> list[str]:
    return sorted(needs.of(load()[name]) - needs.met())


def run(subject: Subject, chosen: Iterable[str]) -> Iterator[tuple[str, str]]:
    return play(subject, {name: load()[name] for name in chosen})


def play(subject: Subject, cases: Mapping[str, Script]) -> Iterator[tuple[str, str]]:
    """Each case's name with PASSED, with LACKS and the features, or with what went wrong."""
    with Player(subject) as player:
        for name, case in cases.items():
            faults: list[Exception] = []
            player.on_divergence = faults.append
            try:
                if missing := sorted(needs.of(case) - needs.met()):
                    yield name, LACKS + ", ".join(missing)
                    continue
                player.play(case, strict=True)
            except (Divergence, BadScript) as error:
                faults.append(error)
            yield name, "\n".join(map(str, faults)) or PASSED
