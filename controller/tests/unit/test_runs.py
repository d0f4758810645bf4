"""The reader's shortcuts, against decoding every message."""

from random import Random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.routeset import NLM_F_APPEND, NLM_F_REPLACE
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.netlink import framing, routes, runs
from fibmirror.netlink.reader import Reader

OIF, METRIC, FLOW = 4, 6, 11


def message(address, bits, link=1, metric=0, table=MAIN_TABLE, *, kind=24, flags=0, more=b""):
    body = routes.RTMSG.pack(Family.of(address), bits, 0, 0, table, 3, 0, 1, 0)
    body += framing.pack(routes.TABLE, table) + framing.pack(routes.DESTINATION, address)
    body += framing.pack(METRIC, metric) + framing.pack(OIF, link) + more
    return framing.HEADER.pack(framing.HEADER.size + len(body), kind, flags, 0, 0) + body


def stream(seed):
    """Long runs of new prefixes, broken by all that may end one."""
    chance, seen, size = Random(seed), [], 4
    for _ in range(3000):
        bits = chance.randint(1, 8 * size)
        place = prefix.make(chance.randbytes(size), bits)[:-1], bits
        link, odd = chance.randint(1, 3), chance.randrange(300)
        if odd < 4 and seen:
            flags = chance.choice((0, NLM_F_REPLACE, NLM_F_APPEND))
            for again in seen[-chance.randint(1, 20) :]:
                kind = routes.NEW_ROUTE if odd else routes.DEL_ROUTE
                yield message(*again, link, chance.randrange(2), kind=kind, flags=flags)
        elif odd == 4:
            size = 20 - size
        elif odd == 5:
            yield message(*place, link, table=7)
        elif odd == 6:
            yield message(*place, link, more=framing.pack(FLOW, 9))
        elif odd == 7:
            yield message(b"\xff" * size, bits, link)
        elif odd == 8:
            yield message(bytes(size), 8 * size + 1, link)
        else:
            seen.append(place)
            yield message(*place, link)


def outcome(data):
    reader = Reader(KernelState())
    reader.contested = set()
    assert reader.apply(data) == b""
    tables = reader.state.routes
    changed = {key: list(each) for key, each in tables.changed.items() if each}
    return tables.tables, changed, reader.contested, reader.state.resync_reason


@pytest.mark.parametrize("seed", range(8))
def test_the_shortcuts_change_nothing(seed, monkeypatch):
    data, taken, run = b"".join(stream(seed)), [], Reader._run
    monkeypatch.setattr(Reader, "_run", lambda *given: taken.append(run(*given)) or taken[-1])
    quick = outcome(data)
    assert sum(map(len, taken)) > 200
    monkeypatch.setattr(runs, "layout", lambda *_: None)
    assert quick == outcome(data)
