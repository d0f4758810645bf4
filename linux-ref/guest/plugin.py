"""The pytest mark `guest`: an ordinary test that runs in the guest if this kernel cannot hold it.

    @pytest.mark.guest("srv6", "vrf")     in the guest if one of these features is missing here
    @pytest.mark.guest                    always in the guest
    @pytest.mark.long                     takes minutes in the guest, so runs there only with --long
    @pytest.mark.long(boots=True)         boots guests of its own, so runs only with --long

A session's `guest` tests share one boot and one pytest, which start before the first native test.
They come last in the order, where their reports are passed on as if they had run here.
"""

from collections.abc import Generator

import pytest

from guest import features, image, machine
from guest.relay import Recorder, Relay

_RELAYED = pytest.StashKey[bool]()
_LEFT_OUT = pytest.StashKey[list[pytest.Item]]()
_RELAY = pytest.StashKey[Relay]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-guest", action="store_true", help="skip tests that need the guest")
    parser.addoption("--long", action="store_true", help="run the guest's long tests too")
    parser.addoption("--guest-folder", help="set by the outer pytest for the one in the guest")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "guest(*features): runs in the guest if one is missing")
    config.addinivalue_line("markers", "long: runs in the guest only with --long")
    if folder := config.getoption("--guest-folder"):
        config.pluginmanager.register(Recorder(config, folder))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    yield
    for item in items:
        if marks := list(item.iter_markers("guest")):
            _place(config, item, {feature for mark in marks for feature in mark.args})
        if _boots(item) and (reason := _obstacle(config)):
            item.add_marker(pytest.mark.skip(f"needs the guest: {reason}"))
    items.sort(key=lambda item: _RELAYED in item.stash)
    if not config.getoption("--long"):
        long = [
            item
            for item in items
            if item.get_closest_marker("long") and (_RELAYED in item.stash or _boots(item))
        ]
        items[:] = [item for item in items if item not in long]
        config.stash[_LEFT_OUT] = long
        config.hook.pytest_deselected(items=long)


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


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    relayed = [item for item in session.items if _RELAYED in item.stash]
    if relayed and not session.config.option.collectonly and not session.testsfailed:
        relay = session.config.stash[_RELAY] = Relay(session.config, relayed)
        session.config.add_cleanup(relay.close)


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
    if left_out := config.stash.get(_LEFT_OUT, []):
        terminalreporter.section("too slow in the guest: `make test LONG=1` runs these too")
        # Those that boot guests of their own come by the dozen, so each is named only once.
        names = (i.nodeid.partition("[")[0] if _boots(i) else i.nodeid for i in left_out)
        for name in dict.fromkeys(names):
            terminalreporter.line(name)
    if _RELAY in config.stash:
        terminalreporter.section("seconds in the guest")
        for name, seconds in config.stash[_RELAY].seconds.items():
            terminalreporter.line(f"{seconds:6.0f}  {name}")
