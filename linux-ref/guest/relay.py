"""Carries test reports from a pytest in the guest to the one outside, through a shared folder.

The folder holds `wanted` (the tests' ids), `reports` (one a line) and `log`. The log is locked for
as long as the guest runs, so a worker that did not start the guest can tell that it has ended.
"""

import fcntl
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest

from fibmirror.mininet.namespace import stop

# For a test with no timeout mark of its own. Emulation is slow, and slower on a busy machine.
TEST_SECONDS = 1800
# A guest that reports nothing for this long has hung.
SILENCE_SECONDS = 3600
LAUNCHER = (sys.executable, "-m", "guest", "--share")


class Recorder:
    """The end in the guest. It keeps the tests that were asked for, and writes their reports."""

    def __init__(self, config: pytest.Config, folder: str) -> None:
        self._config, self._folder = config, Path(folder)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        found = {item.nodeid: item for item in items}
        wanted = json.loads((self._folder / "wanted").read_text())
        items[:] = [found[name] for name in wanted if name in found]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with (self._folder / "reports").open("a") as reports:
            reports.write(json.dumps(data, default=str) + "\n")


class GuestRun:
    """The guest's process. Making one boots it in the background, for the tests in `wanted`."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._folder, self._started = folder, time.time()
        files = {name.partition("::")[0]: 0 for name in json.loads((folder / "wanted").read_text())}
        (folder / "reports").touch()
        command = [
            *("setpriv", "--pdeathsig", "KILL", *LAUNCHER, str(folder)),
            # Other installed plugins would only add imports, which are slow there.
            *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"),
            *("-p", "pytest_timeout", "-p", "no:cacheprovider", f"--timeout={TEST_SECONDS}"),
            *(f"--guest-folder={folder}", f"--rootdir={config.rootpath}", "-v", "--long"),
            *("--continue-on-collection-errors", *files),
        ]
        with (folder / "log").open("wb") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=config.rootpath,
                env={**os.environ, "TMPDIR": str(folder)},
                # Linux may share the CPU out by session, and each router has sessions of its own.
                start_new_session=True,
            )

    def close(self) -> None:
        stop(self._process)

    def seconds(self) -> dict[str, float]:
        """How long the boot took, and each file's tests."""
        seconds: dict[str, float] = defaultdict(float)
        *lines, _unfinished = (self._folder / "reports").read_bytes().split(b"\n")
        for report in map(json.loads, lines):
            seconds.setdefault("booting and collecting", report["start"] - self._started)
            seconds[report["nodeid"].partition("::")[0]] += report["duration"]
        return seconds


class Relay:
    """The end outside, which reads the reports. Each worker has its own."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._received: dict[str, list[pytest.TestReport]] = defaultdict(list)
        self._offset = 0

    def reports(self, item: pytest.Item) -> list[pytest.TestReport]:
        """Waits for the test's end. If the guest ends or hangs first, the test has failed."""
        received = self._received[item.nodeid]
        while True:
            ended = self._guest_has_ended()
            self._read_new()
            if received and received[-1].when == "teardown":
                return received
            hung = time.time() - (self._folder / "reports").stat().st_mtime > SILENCE_SECONDS
            if ended or hung:
                log = (self._folder / "log").read_text(errors="replace")[-6000:]
                text = f"the guest {'ended' if ended else 'hung'} before this test ended:\n{log}"
                return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
            time.sleep(0.2)

    def _guest_has_ended(self) -> bool:
        with (self._folder / "log").open("rb") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def _read_new(self) -> None:
        with (self._folder / "reports").open("rb") as reports:
            reports.seek(self._offset)
            *lines, _unfinished = reports.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            hook = self._config.hook.pytest_report_from_serializable
            report = hook(config=self._config, data=json.loads(line))
            if isinstance(report.longrepr, list):
                # The place and reason of a skip, which pytest wants as a tuple.
                report.longrepr = tuple(report.longrepr)
            self._received[report.nodeid].append(report)
