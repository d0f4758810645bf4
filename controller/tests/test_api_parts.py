"""The parts of the API that need no kernel."""

import asyncio
import socket

import pytest
from starlette.responses import PlainTextResponse

from fibmirror import prefix
from fibmirror.api import connections
from fibmirror.api.listening import Listener
from fibmirror.api.server import Server
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    MAIN_TABLE,
    Address,
    Family,
    Hop,
    Link,
    LinkSettings,
    Route,
    Settings,
)
from fibmirror.report import forwarding, routes

HEAD = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n"


def test_only_a_connection_without_a_whole_request_is_closed(monkeypatch, tmp_path):
    monkeypatch.setattr(connections, "PATIENCE", 0.3)
    idlers_closed = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/slow":
            await idlers_closed.wait()
        await PlainTextResponse("ok")(scope, receive, send)

    async def say(words):
        reader, writer = await asyncio.open_unix_connection(tmp_path / "api")
        writer.write(words)
        answers = (await reader.read()).count(b"200 OK")
        writer.close()
        return answers

    async def scenario(server):
        serving = asyncio.create_task(server.answer())
        slow = asyncio.create_task(say(HEAD.replace(b"/ ", b"/slow ") + b"{}"))
        idlers = b"", HEAD[:9], HEAD + b"{", HEAD + b"{}" + HEAD[:9]
        answers = await asyncio.gather(*map(say, idlers))
        idlers_closed.set()
        answers.append(await slow)
        server.stop()
        await serving
        return answers

    with socket.create_server(str(tmp_path / "api"), family=socket.AF_UNIX) as listener:
        running = asyncio.wait_for(scenario(Server(app, Listener(listener))), 30)
        assert asyncio.run(running) == [0, 0, 0, 1, 1]


def grow(table, turn):
    table[b"new %d" % turn] = None


def swap(table, turn):
    """Keeps the size. The rehash then skips as many prefixes as were added."""
    if turn == 0:
        del table[next(iter(table))]
        table[b"new"] = None
        rehash(table, turn)


def rehash(table, turn):
    for _ in range(1000):
        table[b"passing"] = None
        del table[b"passing"]


@pytest.mark.parametrize(("change", "gaps"), [(None, 3), (grow, 3), (swap, 0), (rehash, 3)])
def test_a_table_is_copied_in_slices_and_no_change_loses_a_prefix(monkeypatch, change, gaps):
    monkeypatch.setattr(routes, "_SCANNED_AT_ONCE", 10)
    table = dict.fromkeys(b"%d" % n for n in range(103))
    for gap in range(gaps):
        del table[b"%d" % gap]
    before = set(table)

    async def scenario():
        copying, turns = asyncio.create_task(routes._prefixes(lambda: table)), 0
        while not copying.done():
            await asyncio.sleep(0)
            if change:
                change(table, turns)
            turns += 1
        return [each for part in copying.result() for each in part], turns

    copied, turns = asyncio.run(scenario())
    assert len(copied) == len(set(copied))
    assert set(copied) >= before & table.keys()
    assert change or turns >= 10


def test_forwarding_matters_only_for_a_family_with_addresses_or_routes_on_ports():
    state, table = KernelState(), (Family.IPV6, MAIN_TABLE)
    state.settings.put(Family.IPV6, Settings(forwarding=False))
    state.ports.put(2, Port(2))
    for index in (2, 3):
        state.links.put(index, Link(index, f"e{index}"))
        state.link_settings.put((index, Family.IPV6), LinkSettings(forwarding=False))
    state.addresses.put((2, Family.IPV6), frozenset({Address(prefix.parse("fe80::1")[:-1], 64)}))
    state.routes.add(table, prefix.parse("fe80::/64"), Route(hops=(Hop(2),), protocol=2))
    state.routes.add(table, prefix.parse("::/0"), Route(hops=(Hop(3),)))
    assert forwarding.stalled(state, Family.IPV6) == []
    state.routes.add(table, prefix.parse("fd00::/8"), Route(hops=(Hop(2),)))
    assert forwarding.stalled(state, Family.IPV6) == [state.links[2]]
