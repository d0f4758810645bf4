"""Records the running labs, so that another terminal can reach one and `make stop` can end them.

A process is recorded with the time at which it started, so that one which later gets the same id
is never taken for it.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from fibmirror.config.address import RUN_DIRECTORY
from rig.waiting import until

_PATIENCE = 30


@dataclass(frozen=True)
class OpenRouter:
    target: str
    namespace: str
    socket: str


def directory() -> Path:
    return Path(os.environ.get("FIBMIRROR_LABS") or RUN_DIRECTORY / "labs")


def socket_link(router: str) -> Path:
    return directory() / f"{router}.sock"


class Record:
    """This process's lab."""

    def __init__(self) -> None:
        self._path = directory() / f"{os.getpid()}.json"
        self._routers: Mapping[str, OpenRouter] = {}
        self._processes: set[psutil.Process] = set()

    def __enter__(self) -> "Record":
        directory().mkdir(parents=True, exist_ok=True)
        self.update()
        return self

    def __exit__(self, *_: object) -> None:
        _clear(self._path)

    def announce(self, routers: Mapping[str, OpenRouter]) -> None:
        """Takes the routers' names over from any lab that was opened earlier."""
        self._routers = routers
        self.update()
        for name, router in routers.items():
            socket_link(name).unlink(missing_ok=True)
            socket_link(name).symlink_to(router.socket)

    def update(self) -> None:
        """Records the processes that have been started since."""
        lab = psutil.Process()
        found = self._processes | set(lab.children(recursive=True))
        self._processes = {each for each in found if each.is_running()}
        record = {
            "lab": _identity(lab),
            "processes": [_identity(each) for each in self._processes],
            "routers": {name: asdict(router) for name, router in self._routers.items()},
        }
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(record))
        draft.replace(self._path)


def newest() -> dict[str, OpenRouter]:
    """The routers of the lab that was opened last, or nothing if none is open."""
    for _, record in sorted(_records(), key=lambda found: found[1]["lab"][1], reverse=True):
        if record["routers"] and _running([record["lab"]]):
            return {name: OpenRouter(**fields) for name, fields in record["routers"].items()}
    return {}


def stop_all() -> Iterator[str]:
    """Ends every recorded lab, and tells what it did."""
    for path, record in _records():
        if lab := _running([record["lab"]]):
            _end(lab)
            yield f"Ended the lab of process {lab[0].pid}."
        else:
            yield f"Cleaned up after the lab of process {record['lab'][0]}, which had died."
        if left := _clear(path):
            yield f"Ended what it had left running: process {', '.join(map(str, left))}."


def _clear(path: Path) -> list[int]:
    """Removes what is left of a lab. Returns the processes that had to be ended."""
    if not path.exists():
        return []
    record = json.loads(path.read_text())
    left = _running(record["processes"])
    _end(left)
    for name, router in record["routers"].items():
        with suppress(OSError):
            if str(socket_link(name).readlink()) == router["socket"]:
                socket_link(name).unlink()
    path.unlink(missing_ok=True)
    return sorted(each.pid for each in left)


def _records() -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(directory().glob("*.json")):
        with suppress(FileNotFoundError):
            yield path, json.loads(path.read_text())


def _identity(process: psutil.Process) -> tuple[int, float]:
    return process.pid, process.create_time()


def _running(identities: list[list[Any]]) -> list[psutil.Process]:
    found = []
    for pid, started in identities:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.create_time() == started and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _end(processes: list[psutil.Process]) -> None:
    identities = [list(_identity(each)) for each in processes]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in _running(identities):
            with suppress(psutil.NoSuchProcess):
                end(process)
                # One that was suspended would never see the signal.
                process.resume()
        with suppress(TimeoutError):
            until(lambda: not _running(identities), "processes to end", _PATIENCE)
