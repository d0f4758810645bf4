"""What the reports say of objects that are short of something."""

import asyncio
from types import SimpleNamespace

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.srv6 import Behaviour, LocalSid
from fibmirror.kernel.values import MAIN_TABLE, Family, Hop, Route
from fibmirror.mirror.snapshot import FibView, SyncStatus, TablesView
from fibmirror.pipeline import tables
from fibmirror.pipeline.reasons import Reason
from fibmirror.provision.tenants.reader import InstalledTenant
from fibmirror.provision.tenants.steps import DEFAULTS
from fibmirror.report import shortage, tenants
from fibmirror.report.offload import OffloadState

MAIN = Family.IPV6, MAIN_TABLE
SIDS = [prefix.parse(f"fcbb::{number}/128") for number in range(1, 11)]


def snapshot_of(model):
    model.step()
    sync = model.sync
    return SimpleNamespace(
        kernel=model.state,
        fib=FibView(model.fib),
        tables=TablesView(sync.installed, sync.used, sync.planner, 0, lambda *_: False, set()),
        sync=SyncStatus(waiting_for="", lag=0, backlog=0, filled=True, connected=True),
    )


@pytest.mark.parametrize(("capacity", "punted"), [(20, 0), (0, 10)])
def test_a_sid_without_room_is_reported_as_punted(model, capacity, punted):
    model.device.capacities[tables.LOCAL_SIDS] = capacity
    end = Route(hops=(Hop(2, encapsulation=LocalSid(Behaviour.END)),))
    for sid in SIDS:
        model.state.routes.add(MAIN, sid, end)
    snapshot = snapshot_of(model)
    offload = OffloadState(snapshot)
    reasons = [offload.route(MAIN, sid) for sid in SIDS]
    assert reasons == [Reason.TABLE_FULL] * punted + [None] * (len(SIDS) - punted)
    assert shortage.count(snapshot) == punted


@pytest.mark.parametrize(
    ("behaviour", "ipv6_is_off", "opened"),
    [
        (Behaviour.END_DT4, False, True),
        (Behaviour.END_DT4, True, False),
        (Behaviour.END_DT46, False, False),
    ],
)
def test_an_ipv4_only_tenant_whose_link_has_ipv6_is_reported(model, behaviour, ipv6_is_off, opened):
    held = InstalledTenant(
        "red", 100, link=model.state.links[1], ipv4_only=ipv6_is_off, closed=set(DEFAULTS)
    )
    held.sids["fcbb::1"] = behaviour
    answer = asyncio.run(tenants.describe(snapshot_of(model), held))
    assert (answer["reason"] == "opened") == opened
