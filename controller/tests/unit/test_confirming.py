"""What a routing daemon is told as its route moves in and out of a full table."""

from types import SimpleNamespace

import pytest

from fibmirror.api import confirming
from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.netlink import fpm
from fibmirror.pipeline.reasons import Reason

BGP = 186


@pytest.fixture
def asked(model, monkeypatch):
    """Gives the replies to a question and then to reviews, with the route `in` or `out` at each."""
    table, destination, _ = model.add("198.18.0.0/24", 2, protocol=BGP)
    route = fpm.FpmRoute(table, destination, b"", BGP)
    words = {fpm.reply(route, is_offloaded=True): "yes", fpm.reply(route, is_offloaded=False): "no"}
    monkeypatch.setattr(confirming, "OffloadState", lambda snapshot: snapshot)

    def seeing(place):
        reason = Reason.TABLE_FULL if place == "out" else None
        return SimpleNamespace(kernel=model.state, route=lambda *_: reason)

    def replies(places):
        routes, (first, *later) = confirming.Confirmations(), places.split()
        routes.note([fpm.FpmUpdate(route, True)])
        sent = [routes.answer(routes.questions(), seeing(first))]
        sent += [routes.review(routes.answered(), seeing(x), is_full=x != "room")[0] for x in later]
        return " ".join(words[each] if each else "-" for each in sent)

    return replies


@pytest.mark.parametrize(
    ("places", "told"),
    [
        ("in out in out out", "yes - - - no"),
        ("out in out in in", "no - - - yes"),
        ("in out out in in out out in in out out", "yes - no - yes - - - - - -"),
        ("out in in room out out", "no - yes - - no"),
    ],
)
def test_an_answer_changes_at_the_second_review_and_never_flaps(asked, places, told):
    assert asked(places) == told


def test_a_daemon_may_not_send_routes_without_end(monkeypatch):
    monkeypatch.setattr(confirming, "MOST_ROUTES", 3)
    routes = (fpm.FpmRoute((2, 254), prefix.parse(f"10.0.0.{n}"), b"", BGP) for n in range(4))
    with pytest.raises(FibmirrorError, match="more than 3 routes"):
        confirming.Confirmations().note(fpm.FpmUpdate(each, True) for each in routes)


@pytest.mark.parametrize(
    "text", ["", "2620", ":2620", "example.org:2620", "127.1:2620", "::1:2620"]
)
def test_fpm_takes_only_one_plain_address(text):
    with pytest.raises(FibmirrorError, match="is not IP:PORT"):
        Options("xdp", ("eth0",), fpm=text)
