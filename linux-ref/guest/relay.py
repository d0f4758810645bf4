"""Carrying test reports from a pytest in the guest to the one outside, through a shared folder."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pytest

from rig.namespace import stop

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


class Relay:
    """The end outside. Making one boots the guest in the background."""

    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item]) -> None:
        self._config, self._started = config, time.time()
        self._scratch = tempfile.TemporaryDirectory(prefix="guest-tests-")
        self._folder = folder = Path(self._scratch.name)
        self._arrived: dict[str, list[pytest.TestReport]] = defaultdict(list)
        self._read = 0
        self.seconds: dict[str, float] = defaultdict(float)
        (folder / "wanted").write_text(json.dumps([item.nodeid for item in items]))
        (folder / "reports").touch()
        command = [
            *("setpriv", "--pdeathsig", "KILL", *LAUNCHER, str(folder)),
            # Other installed plugins would only add imports, which are slow there.
            *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"),
            *("-p", "pytest_timeout", "-p", "no:cacheprovider", f"--timeout={TEST_SECONDS}"),
            *(f"--guest-folder={folder}", f"--rootdir={config.rootpath}", "-v"),
            *("--continue-on-collection-errors", *{str(item.path): 0 for item in items}),
        ]
        with (folder / "log").open("wb") as log:
            self._guest = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=config.rootpath,
                env={**os.environ, "TMPDIR": str(folder)},
            )

    def close(self) -> None:
        stop(self._guest)
        self._scratch.cleanup()

    def reports(self, item: pytest.Item) -> list[pytest.TestReport]:
        """Waits for the test's end. If the guest ends first, the test has failed."""
        arrived = self._arrived[item.nodeid]
        while True:
            ended = self._guest.poll() is not None
            self._take_new()
            if arrived and arrived[-1].when == "teardown":
                return arrived
            if ended:
                log = (self._folder / "log").read_text(errors="replace")[-6000:]
                text = f"the guest ended before this test did:\n{log}"
                return [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
            if time.time() - (self._folder / "reports").stat().st_mtime > SILENCE_SECONDS:
                stop(self._guest)
            time.sleep(0.2)

    def _take_new(self) -> None:
        with (self._folder / "reports").open("rb") as reports:
            reports.seek(self._read)
            *lines, _unfinished = reports.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            hook = self._config.hook.pytest_report_from_serializable
            report = hook(config=self._config, data=json.loads(line))
            if isinstance(report.longrepr, list):
                # The place and reason of a skip, which pytest wants as a tuple.
                report.longrepr = tuple(report.longrepr)
            if not self.seconds:
                self.seconds["booting and collecting"] = report.start - self._started
            self.seconds[report.nodeid.partition("::")[0]] += report.duration
            self._arrived[report.nodeid].append(report)
