from ipaddress import ip_address

import pytest

from fibmirror.kernel.encapsulation import EncapType, UnknownEncap
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.netlink import encapsulations, framing

A, B, GATEWAY = (ip_address(each).packed for each in ("fc00::a", "fc00::b", "10.0.0.1"))
TYPE, DATA = 21, 22
VALUES = [
    *(Headend(mode, (A, B)) for mode in Mode),
    LocalSid(Behaviour.END, psp=True),
    LocalSid(Behaviour.END, csid=(32, 16)),
    LocalSid(Behaviour.END_X, via=A),
    LocalSid(Behaviour.END_DX4, via=GATEWAY),
    LocalSid(Behaviour.END_DT6, table=7),
    LocalSid(Behaviour.END_DT46, vrf_table=7),
    LocalSid(Behaviour.END_B6_ENCAPS, segments=(A, B)),
]


def encoded(value):
    found = framing.attributes(encapsulations.encode(value, TYPE, DATA))
    return framing.number(found, TYPE), found[DATA]


def test_every_kind_has_an_example():
    assert {value.type for value in VALUES} == set(EncapType)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: str(value.describe()))
def test_a_value_survives_encoding(value):
    assert encapsulations.decode(*encoded(value)) == value


@pytest.mark.parametrize("value", VALUES, ids=lambda value: str(value.describe()))
def test_a_newer_attribute_makes_a_value_unknown(value):
    kind, data = encoded(value)
    found = encapsulations.decode(kind, data + framing.pack(99, 1))
    assert (found.type, found.is_endpoint, found.describe()) == (None, False, {"encap": "other"})


def test_unknown_kinds_tell_hops_apart():
    mpls = [encapsulations.decode(1, framing.pack(1, label)) for label in (100, 100, 200)]
    assert isinstance(mpls[0], UnknownEncap)
    assert mpls[0] == mpls[1] != mpls[2]
    assert encapsulations.decode(0, b"") is None


@pytest.mark.parametrize("extra", [b"", framing.pack(99, 1)], ids=["known", "unknown"])
def test_packet_counts_do_not_change_a_sid(extra):
    kind, data = encoded(LocalSid(Behaviour.END))
    counted = (data + extra + framing.nest(10, framing.pack(2, count)) for count in (1, 2))
    assert len({encapsulations.decode(kind, each) for each in counted}) == 1
