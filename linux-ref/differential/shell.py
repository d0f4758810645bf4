"""Runs a script's commands in a namespace, fast.

Starting `ip` costs far more than most commands do, above all in an emulated guest, so one
`ip -batch` stays open for each set of options.
"""

import json
import shlex
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from differential import new_rules
from fibmirror.mininet.namespace import Namespace

# No such object exists, so `ip` complains of it by name once the line before it is done.
_MARK = "end-of-command"
_ENCAP_KEYS = {
    *("mode", "segs", "srh", "hmac", "action", "nh4", "nh6", "table", "vrftable", "oif"),
    *("flavors", "lblen", "nflen", "stats64"),
}


@dataclass(frozen=True)
class Result:
    ok: bool
    text: str


class Shell:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._batches: dict[tuple[str, ...], subprocess.Popen[str]] = {}
        self._old_settings: list[tuple[str, str]] = []

    def close(self) -> None:
        while self._batches:
            self._batches.popitem()[1].communicate()

    def run(self, line: str) -> Result:
        program, *words = line.split()
        if program == "ip":
            return self._ip(words)
        if program == "sysctl":
            return self._sysctl(words[-1])
        done = self.namespace.run(shlex.split(line), check=False)
        return Result(done.returncode == 0, done.stdout + done.stderr)

    def must(self, *lines: str) -> None:
        """Runs `ip` commands that have no options, all in one exchange."""
        result = self._in_batch((), "\n".join(line.removeprefix("ip ") for line in lines))
        if not result.ok:
            raise RuntimeError(f"one of {lines} failed: {result.text}")

    def delete_links(self, names: Collection[str]) -> None:
        """Some may have gone with the ones before them."""
        if names:
            self._in_batch((), "\n".join(f"link del {name}" for name in names))
            self.close()

    def delete_qdiscs(self, links: Iterable[str]) -> None:
        """Most links have none, so errors are passed over. ffff:fff1 is ingress or clsact."""
        lines = [
            f"qdisc del dev {link} parent {at}\n" for link in links for at in ("root", "ffff:fff1")
        ]
        self.namespace.run("tc -force -batch -", stdin="".join(lines), check=False)

    def query(self, words: str, family: int | None = None) -> list[dict[str, Any]]:
        """The objects that `ip` lists, with numbers for names; none if it fails."""
        result = self.run(f"ip -json -Numeric {f'-{family}' if family else ''} {words}")
        if not (result.ok and result.text.strip()):
            return []
        hook = _nest_encap if '"encap"' in result.text else None
        listed: list[dict[str, Any]] = json.loads(result.text, object_pairs_hook=hook)
        return listed

    def undo_settings(self) -> None:
        while self._old_settings:
            self._write(*self._old_settings.pop())

    def _ip(self, words: list[str]) -> Result:
        options = tuple(takewhile(lambda word: word.startswith("-"), words))
        words = words[len(options) :]
        if words[:2] == ["rule", "add"] and set(words) & set(new_rules.SELECTORS):
            error = new_rules.add(self.namespace, 6 if "-6" in options else 4, words[2:])
            return Result(not error, error)
        result = self._in_batch(options, " ".join(words))
        if words[:2] in (["link", "del"], ["link", "delete"]) or {"set", "name"} <= set(words):
            # `ip` remembers which index a name has, and a new link may take the name.
            self.close()
        return result

    def _in_batch(self, options: tuple[str, ...], line: str) -> Result:
        if options not in self._batches:
            with self.namespace.entered():
                self._batches[options] = subprocess.Popen(
                    ["stdbuf", "-oL", "ip", *options, "-force", "-batch", "-"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
        batch = self._batches[options]
        assert batch.stdin and batch.stdout
        batch.stdin.write(f"{line}\n{_MARK}\n")
        batch.stdin.flush()
        text = ""
        for printed in batch.stdout:
            if _MARK in printed:
                batch.stdout.readline()
                text, failed, _ = text.partition("Command failed -:")
                return Result(not failed, text)
            text += printed
        # Even with -force, `ip` exits on some errors.
        self._batches.pop(options).communicate()
        return Result(False, text)

    def _sysctl(self, assignment: str) -> Result:
        name, _, value = assignment.partition("=")
        path = (name if "/" in name else name.replace(".", "/")).removeprefix("net/")
        if ".." in path or path.startswith("/") or not name.startswith("net"):
            return Result(False, "only settings under net belong to the namespace")
        try:
            with self.namespace.entered():
                old = Path("/proc/sys/net", path).read_text()
        except OSError as error:
            return Result(False, str(error))
        self._old_settings.append((path, old))
        return self._write(path, value)

    def _write(self, path: str, value: str) -> Result:
        try:
            self.namespace.sysctl(path, value)
        except OSError as error:
            return Result(False, str(error))
        return Result(True, "")


def _nest_encap(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Older versions of `ip` mix an encapsulation's fields with the route's, `table` included."""
    listed: dict[str, Any] = {}
    encap: dict[str, Any] | None = None
    for key, value in pairs:
        if key == "encap" and isinstance(value, str):
            listed[key] = encap = {}
        elif encap is not None and key in _ENCAP_KEYS and _belongs(key, encap):
            encap[key] = value
        else:
            listed[key], encap = value, None
    return listed


def _belongs(key: str, encap: dict[str, Any]) -> bool:
    return key != "table" or encap in ({"action": "End.T"}, {"action": "End.DT6"})
