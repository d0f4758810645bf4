"""Groups and orders the tests for pytest-xdist's `--dist loadgroup --no-loadscope-reorder`.

A group runs on one worker, in order. It is a test's module, unless the mark `xdist_group` names
another. Tests in different groups may run at the same time, so they must share nothing.
"""

import os
from collections import Counter
from fnmatch import fnmatch

import pytest

_SHOWN_GROUPS = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("longest_first", "patterns of the groups to start first, in order", "args")


def pytest_configure(config: pytest.Config) -> None:
    # The guest's pytest does not load xdist.
    config.addinivalue_line("markers", "xdist_group(name): runs on one worker with its namesakes")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(GroupTimer())


@pytest.fixture(scope="session", autouse=True)
def _private_xtables_lock(tmp_path_factory: pytest.TempPathFactory) -> None:
    """All namespaces share one lock, and before 1.8.8 iptables-legacy fails if it is taken."""
    os.environ["XTABLES_LOCKFILE"] = str(tmp_path_factory.getbasetemp() / "xtables.lock")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not hasattr(config, "workerinput"):
        return
    patterns = [*config.getini("longest_first"), "*"]
    ranks = {}
    for item in items:
        if mark := item.get_closest_marker("xdist_group"):
            group = mark.args[0]
        else:
            group = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(group))
        item.user_properties.append(("group", group))
        ranks[item] = next(n for n, pattern in enumerate(patterns) if fnmatch(group, pattern))
    items.sort(key=ranks.__getitem__)


class GroupTimer:
    """Prints how long the slowest groups took, which is what `longest_first` should follow."""

    def __init__(self) -> None:
        self._milliseconds: Counter[object] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if group := dict(report.user_properties).get("group"):
            self._milliseconds[group] += round(1000 * report.duration)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._milliseconds:
            terminalreporter.section("seconds in the slowest groups")
            for group, spent in self._milliseconds.most_common(_SHOWN_GROUPS):
                terminalreporter.line(f"{spent / 1000:6.0f}  {group}")
