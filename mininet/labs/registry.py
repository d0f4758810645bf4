"""How `make shell` finds a lab that is open in another terminal.

An open lab holds a lock on its file, so a file that a killed lab left behind is known as stale.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from fibmirror.api.address import RUN_DIRECTORY


@dataclass(frozen=True)
class OpenRouter:
    target: str
    namespace: str


def _directory() -> Path:
    return Path(os.environ.get("FIBMIRROR_LABS") or RUN_DIRECTORY / "labs")


@contextmanager
def announced(routers: dict[str, OpenRouter]) -> Iterator[None]:
    _directory().mkdir(parents=True, exist_ok=True)
    path = _directory() / f"{os.getpid()}.json"
    with path.open("w") as file:
        json.dump({name: asdict(router) for name, router in routers.items()}, file)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink()


def newest() -> dict[str, OpenRouter]:
    """The routers of the lab that was opened last, or nothing if none is open."""
    for path in sorted(_directory().glob("*.json"), key=os.path.getmtime, reverse=True):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return {name: OpenRouter(**fields) for name, fields in json.load(file).items()}
    return {}
