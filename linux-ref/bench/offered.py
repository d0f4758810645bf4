"""Sends frames on a link at a steady rate, from one thread or several."""

import errno
import os
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cffi

from bench import frames
from fibmirror.errors import FibmirrorError

# Frames go in bursts of what is due, up to half of what a NAPI poll takes.
BURST = 32
# A sender that falls behind gives up this long after the time that it was given, as a share of it.
_GRACE = 0.01

# Python has no sendmmsg, and a call for each frame would be the limit of every search.
_ffi: Any = cffi.FFI()
_ffi.cdef("""
    struct iovec { const void *base; size_t length; };
    struct msghdr { void *name; uint32_t name_length; struct iovec *parts; size_t count;
                    void *control; size_t control_length; int flags; };
    struct mmsghdr { struct msghdr header; unsigned sent; };
    int sendmmsg(int fd, struct mmsghdr *, unsigned count, int flags);
""")
_libc = _ffi.dlopen(None)


class Offer(NamedTuple):
    sent: int
    kept_pace: bool


def offer(link: str, flows: Sequence[bytes], rate: float, seconds: float, senders: int) -> Offer:
    """Sends the flows' frames in turn. A sender that falls behind still stops on time."""
    each = max(round(rate * seconds / senders), 1)
    with ThreadPoolExecutor(senders) as pool:
        sent = sum(pool.map(lambda _: _send(link, flows, each, seconds), range(senders)))
    return Offer(sent, sent == each * senders)


def _send(link: str, flows: Sequence[bytes], count: int, seconds: float) -> int:
    buffers = [_ffi.from_buffer(frame) for frame in flows]
    parts = _ffi.new("struct iovec[]", [(buffer, len(buffer)) for buffer in buffers])
    # With a burst to spare, so that one can start at any flow.
    headers = [{"parts": parts + n % len(flows), "count": 1} for n in range(len(flows) + BURST)]
    messages = _ffi.new("struct mmsghdr[]", [{"header": header} for header in headers])

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as raw:
        raw.bind((link, 0))
        # A qdisc may drop a frame that it has taken, which would pass for the device's loss.
        frames.bypass_qdisc(raw)
        sent, started = 0, time.monotonic()
        while sent < count:
            share = (time.monotonic() - started) / seconds
            if due := min(int(share * count) + 1, count, sent + BURST) - sent:
                taken = _libc.sendmmsg(
                    raw.fileno(), messages + sent % len(flows), due, socket.MSG_DONTWAIT
                )
                if taken < 0 and _ffi.errno not in (errno.ENOBUFS, errno.EAGAIN):
                    raise FibmirrorError(f"cannot send on {link}: {os.strerror(_ffi.errno)}")
                sent += max(taken, 0)
            if share > 1 + _GRACE:
                break
    return sent
