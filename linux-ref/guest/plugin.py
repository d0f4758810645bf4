"""Adds the pytest marks `guest` and `long`, and runs tests in the guest if they need its kernel.

    @pytest.mark.guest("srv6", "vrf")     in the guest if one of these features is missing here
    @pytest.mark.guest                    always in the guest
    @pytest.mark.long                     only with --long, unless it is a `guest` test run natively
    @pytest.mark.long("bmv2")             the same, only where a parameter has one of these values
    @pytest.mark.long(boots=True)         the same, for a test that boots guests of its own

A session's `guest` tests share one boot and one pytest, which start before the first native test.
They come last in the order, where their reports are passed on as if they had run here. Under
xdist, the first worker lists them and the main process, which outlives the workers, owns the guest.
"""

import json
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from guest import features, image, machine
from guest.relay import GuestRun, Recorder, Relay

_FIRST_WORKER = "gw0"
_RELAYED = pytest.StashKey[bool]()
_FOLDER = pytest.StashKey[Path]()
_RELAY = pytest.StashKey[Relay]()
_GUEST = pytest.StashKey[GuestRun]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-guest", action="store_true", help="skip tests that need the guest")
    parser.addoption("--long", action="store_true", help="run the long tests too; -m long: alone")
    parser.addoption("--guest-folder", help="set by the outer pytest for the one in the guest")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "guest(*features): runs in the guest if one is missing")
    config.addinivalue_line("markers", "long(*values): runs only with --long or -m long")
    if outer_folder := config.getoption("--guest-folder"):
        config.pluginmanager.register(Recorder(config, outer_folder))
    if worker := getattr(config, "workerinput", None):
        folder = Path(worker["guest_folder"])
    else:
        scratch = tempfile.TemporaryDirectory(prefix="guest-tests-")
        config.add_cleanup(scratch.cleanup)
        folder = Path(scratch.name)
    config.stash[_FOLDER], config.stash[_RELAY] = folder, Relay(config, folder)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["guest_folder"] = str(node.config.stash[_FOLDER])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    # Before `-m` looks at the marks.
    for item in items:
        item.own_markers = [x for x in item.own_markers if not _is_for_other_values(x, item)]
    yield
    for item in items:
        if marks := list(item.iter_markers("guest")):
            _place(config, item, {feature for mark in marks for feature in mark.args})
        if _boots(item) and (reason := _obstacle(config)):
            item.add_marker(pytest.mark.skip(f"needs the guest: {reason}"))
    items.sort(key=lambda item: _RELAYED in item.stash)
    left_out = []
    if not (config.getoption("--long") or "long" in config.getoption("markexpr").split()):
        left_out = list(filter(_is_long, items))
        items[:] = [item for item in items if not _is_long(item)]
        config.hook.pytest_deselected(items=left_out)
    if getattr(config, "workerinput", {}).get("workerid", _FIRST_WORKER) == _FIRST_WORKER:
        folder = config.stash[_FOLDER]
        if wanted := [item.nodeid for item in items if _RELAYED in item.stash]:
            (folder / "wanted").write_text(json.dumps(wanted))
        if names := dict.fromkeys(item.nodeid.partition("[")[0] for item in left_out):
            (folder / "left-out").write_text("\n".join(names))


def _is_long(item: pytest.Item) -> bool:
    native = item.get_closest_marker("guest") and _RELAYED not in item.stash
    return bool(item.get_closest_marker("long")) and not native


def _is_for_other_values(mark: pytest.Mark, item: pytest.Item) -> bool:
    values = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    return mark.name == "long" and bool(mark.args) and not any(x in values for x in mark.args)


def _boots(item: pytest.Item) -> bool:
    return any(mark.kwargs.get("boots") for mark in item.iter_markers("long"))


def _obstacle(config: pytest.Config) -> str | None:
    return "--no-guest" if config.getoption("--no-guest") else image.obstacle()


def _place(config: pytest.Config, item: pytest.Item, needed: set[str]) -> None:
    if unknown := needed - features.ALL:
        known = ", ".join(sorted(features.ALL))
        raise pytest.UsageError(f"{item.nodeid}: no feature {unknown.pop()} (there are {known})")
    missing = ", ".join(sorted(needed - features.present())) if needed else ""
    if machine.inside():
        if missing:
            item.add_marker(pytest.mark.skip(f"even the guest's kernel lacks {missing}"))
    elif missing or not needed:
        if reason := _obstacle(config):
            item.add_marker(pytest.mark.skip(f"needs the guest: {reason}"))
        else:
            item.stash[_RELAYED] = True
            # Its own limit applies in the guest. Here it also waits for those before it.
            item.add_marker(pytest.mark.timeout(0), append=False)
            # Apart from its module's native tests, or their worker would wait for the guest.
            item.add_marker(pytest.mark.xdist_group("guest"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    config = session.config
    serial = not (hasattr(config, "workerinput") or config.pluginmanager.has_plugin("dsession"))
    if serial and not config.option.collectonly and not session.testsfailed:
        _start_guest(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any) -> None:
    if node.workerinput["workerid"] == _FIRST_WORKER:
        _start_guest(node.config)


def _start_guest(config: pytest.Config) -> None:
    folder = config.stash[_FOLDER]
    if (folder / "wanted").exists():
        guest = config.stash[_GUEST] = GuestRun(config, folder)
        config.add_cleanup(guest.close)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    if _RELAYED not in item.stash:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.config.stash[_RELAY].reports(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if (left_out := config.stash[_FOLDER] / "left-out").exists():
        terminalreporter.section("left out, in whole or part: `make test LONG=1` runs these too")
        terminalreporter.line(left_out.read_text())
    if _GUEST in config.stash:
        terminalreporter.section("seconds in the guest")
        for name, seconds in config.stash[_GUEST].seconds().items():
            terminalreporter.line(f"{seconds:6.0f}  {name}")
