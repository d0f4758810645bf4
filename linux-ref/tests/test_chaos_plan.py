"""Tests the chaos run's order of faults, and its check of memory."""

from random import Random

import pytest

from bench.testbed import WrongAnswer
from chaos.__main__ import MIB, require_level, scripts
from chaos.faults import Fault


@pytest.mark.parametrize("count", [18, 200, 1000])
def test_every_fault_is_caused_and_the_last_two_episodes_end_no_process(count):
    plan = scripts(count, Random(0))
    assert sum(map(len, plan)) == count
    assert {fault for script in plan for fault in script} == set(Fault)
    assert {*plan[-2], *plan[-1]} == {Fault.CABLE, Fault.LINK, Fault.OVERRUN}


def test_memory_that_grows_is_not_level():
    require_level({"controller": 400 * MIB}, {"controller": 450 * MIB})
    with pytest.raises(WrongAnswer, match="the controller grew from 400 to 460 MiB"):
        require_level({"controller": 400 * MIB}, {"controller": 460 * MIB})
