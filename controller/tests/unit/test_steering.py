"""The nexthop objects that a user's P4 may choose."""

from dataclasses import replace

import pytest

from fibmirror.kernel.values import Family, Nexthop
from fibmirror.pipeline import tables
from fibmirror.translate.translator import Translator

NUMBER = 0xFFFF_FFFE
KEY = NUMBER.to_bytes(4, "big") + b"\x20"


def offered(model, family=Family.IPV4):
    return model.sync.installed.get((tables.NEXTHOP_OBJECTS[family], 0), {})


@pytest.fixture
def steering(model):
    model.config = replace(model.config, has_steering=True)
    model.fib = Translator(model.state, model.config)
    model.state.nexthops.put(NUMBER, Nexthop(hop=model.hop(1)))
    model.step()
    return model


def test_a_pipeline_without_the_hook_is_given_no_object(model):
    model.step()
    model.state.nexthops.put(NUMBER, Nexthop(hop=model.hop(1)))
    assert model.step() == 0


def test_an_object_shares_its_nexthop_with_the_routes_that_use_it(steering):
    steering.add("19.0.0.0/8", 2)
    steering.step()
    steering.add("20.0.0.0/8", nexthop=NUMBER)
    assert steering.step() == 1
    assert list(offered(steering, Family.IPV6)) == list(offered(steering)) == [KEY]
    steering.check_against_a_fresh_translation()


def test_a_replaced_object_keeps_its_entry_and_a_deleted_one_loses_it(steering):
    before = dict(offered(steering))
    steering.state.nexthops.put(NUMBER, Nexthop(hop=steering.hop(2)))
    assert steering.step() > 0
    assert offered(steering) == before
    steering.state.remove_nexthops({NUMBER})
    steering.step()
    assert offered(steering) == {}
    steering.check_against_a_fresh_translation()


def test_an_object_whose_nexthop_does_not_fit_is_left_out(steering):
    steering.device.capacities[tables.NEXTHOPS] = 2
    steering.state.nexthops.put(5, Nexthop(hop=steering.hop(2)))
    steering.step()
    installed = steering.sync.installed
    chosen = [x.nexthop for family in Family for x in offered(steering, family).values()]
    assert len(chosen) == 2
    assert all(installed.get((tables.NEXTHOPS, number)) for number in chosen)
