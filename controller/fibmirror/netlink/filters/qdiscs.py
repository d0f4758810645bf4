"""Tells which qdiscs only queue, and so act only while the link is full, as a NIC's ring does.

Every other kind shapes, delays, drops or ranks packets on the operator's orders, and so does any
kind that is not known here.
"""

from fibmirror.netlink.framing import U32, attributes, number
from fibmirror.pipeline.actions import MAX_MTU

_PLAIN = {"noqueue", "noop", "mq", "pfifo_fast", "codel", "fq_codel", "pie", "fq_pie", "sfq"}
# The plain kinds that have a tcf_block. With any filter they drop what it does not classify.
TAKE_FILTERS = {"fq_codel", "fq_pie", "sfq", "cake"}
_FQ_MAX_RATE, _UNLIMITED = 7, 0xFFFFFFFF
_CAKE_RATE, _CAKE_AUTORATE, _CAKE_WASH, _CAKE_ACK_FILTER = 2, 9, 13, 16
# Below these limits a FIFO drops packets even when it is empty.
_LEAST_LIMITS = {"pfifo": 1, "pfifo_head_drop": 1, "bfifo": MAX_MTU}


def is_plain(kind: str, options: bytes) -> bool:
    if kind in _LEAST_LIMITS:
        return len(options) >= U32.size and U32.unpack_from(options)[0] >= _LEAST_LIMITS[kind]
    if kind == "fq":
        return number(attributes(options), _FQ_MAX_RATE, _UNLIMITED) == _UNLIMITED
    if kind == "cake":
        found = attributes(options)
        acts = _CAKE_RATE, _CAKE_AUTORATE, _CAKE_WASH, _CAKE_ACK_FILTER
        return not any(number(found, each) for each in acts)
    return kind in _PLAIN
