"""The parts of the API that need no kernel."""

import asyncio
import shutil
import socket

import pytest
from pydantic import ValidationError
from starlette.responses import PlainTextResponse

from fibmirror.api import connections, listening
from fibmirror.api.listening import Listener
from fibmirror.api.server import Server
from fibmirror.api.turns import Shared, Turns, on_mirror
from fibmirror.config import address
from fibmirror.config.options import Options
from fibmirror.kernel import prefix
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    MAIN_TABLE,
    Address,
    Family,
    FamilySettings,
    Hop,
    Link,
    LinkSettings,
    Route,
)
from fibmirror.mirror import forwarding
from fibmirror.provision.specs import Batch
from fibmirror.provision.tenants.specs import Gateway

HEAD = b"POST /v1/ HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n"


def test_only_a_connection_without_a_whole_request_is_closed(monkeypatch, tmp_path):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    idlers_closed = asyncio.Event()

    async def app(scope, receive, send):
        if scope["path"] == "/v1/slow":
            await on_mirror(idlers_closed.wait)()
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


def test_roots_socket_comes_back_when_its_folder_is_removed(monkeypatch, tmp_path):
    monkeypatch.setattr(address, "RUN_DIRECTORY", tmp_path / "run")
    monkeypatch.setattr("fibmirror.api.server._TICK_SECONDS", 0.05)

    async def scenario(server, path):
        serving = asyncio.create_task(server.answer())
        for _ in range(2):
            shutil.rmtree(path.parent)
            while not await answers(path):
                await asyncio.sleep(0.01)
            assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == modes
        server.stop()
        await serving

    async def answers(path):
        try:
            reader, writer = await asyncio.open_unix_connection(path)
        except OSError:
            return False
        writer.write(HEAD + b"{}")
        line = await reader.readline()
        writer.close()
        return b"200 OK" in line

    modes = 0o600, 0o700
    with listening.listen(Options("xdp", ())) as (own,):
        server = Server(PlainTextResponse("ok"), own)
        asyncio.run(asyncio.wait_for(scenario(server, own.path), 30))
    assert not own.path.exists()


def test_a_wait_ends_when_its_client_leaves(tmp_path):
    began, ended = asyncio.Event(), asyncio.Event()

    @on_mirror
    async def app(scope, receive, send):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def scenario(server):
        serving = asyncio.create_task(server.answer())
        _, writer = await asyncio.open_unix_connection(tmp_path / "api")
        writer.write(HEAD.replace(b"/ ", b"/wait ") + b"{}")
        await began.wait()
        assert not ended.is_set()
        writer.close()
        await ended.wait()
        server.stop()
        await serving

    with socket.create_server(str(tmp_path / "api"), family=socket.AF_UNIX) as listener:
        asyncio.run(asyncio.wait_for(scenario(Server(app, Listener(listener))), 30))


def test_however_many_clients_ask_the_mirror_waits_for_one_step():
    steps = []

    async def request():
        for _ in range(3):
            steps.append("client")
            await asyncio.sleep(0)
        return "done"

    async def scenario():
        turns = Turns(1)
        requests = asyncio.gather(*(turns.take(request()) for _ in range(100)))
        while not requests.done():
            steps.append("mirror")
            await asyncio.sleep(0)
        return requests.result()

    assert asyncio.run(scenario()) == ["done"] * 100
    assert (steps.count("client"), "client client" in " ".join(steps)) == (300, False)


@pytest.mark.parametrize("turns_of_the_loop", range(1, 8))
def test_a_request_that_takes_turns_can_be_cancelled_at_any_point(turns_of_the_loop):
    began, ended = [], []

    async def request():
        began.append(True)
        try:
            await asyncio.sleep(0)
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    async def scenario():
        task = asyncio.create_task(Turns(1).take(request()))
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=30)
        assert (task.cancelled(), began) == (True, ended)

    asyncio.run(scenario())


def test_those_who_ask_during_a_costly_job_share_its_next_run():
    async def scenario():
        runs, started, finish = [], asyncio.Event(), asyncio.Event()

        async def job():
            runs.append(True)
            started.set()
            await finish.wait()
            return len(runs)

        shared = Shared(job)
        first = asyncio.create_task(shared.result())
        await started.wait()
        later = asyncio.gather(*(shared.result() for _ in range(50)))
        await asyncio.sleep(0)
        finish.set()
        return await first, set(await later), len(runs)

    assert asyncio.run(scenario()) == (1, {2}, 2)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (Batch, {"routes": [{"destination": "::/0", "hops": [1] * 128}] * 100}),
        (Batch, {"routes": [{"destination": "::/0", "hops": [{}] * 128}] * 100}),
        (Batch, {"groups": [{"id": 1, "members": [1] * 128}] * 100}),
        (Batch, {"nexthops": [{"id": 1, "dev": "e1", "segments": [1] * 16}] * 100}),
        (Batch, {"delete_nexthops": [0] * 100}),
        (Gateway, {"tenants": [{"addresses": [1] * 256, "routes": [1] * 100}] * 100}),
    ],
)
def test_checking_a_list_stops_at_its_first_bad_item(kind, body):
    with pytest.raises(ValidationError) as refused:
        kind.model_validate(body)
    assert refused.value.error_count() < 10


def test_forwarding_matters_only_for_a_family_with_addresses_or_routes_on_ports():
    state, table = KernelState(), (Family.IPV6, MAIN_TABLE)
    state.settings.put(Family.IPV6, FamilySettings(forwarding=False))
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
