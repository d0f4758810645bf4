"""Sends truncated and mutated frames. FUZZ_SEED and FUZZ_FRAMES choose others, and more."""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace

from scapy.utils import checksum

from fibmirror.pipeline.reasons import Reason
from harness import reference
from harness.case import Case
from harness.names import V4, V6
from harness.packets import ICMP, TCP, Packet, Srh
from harness.reference import BINDING, DT46, END, PSP
from harness.srv6 import path
from harness.wire import punted

SEED = int(os.environ.get("FUZZ_SEED", "1"))
FRAMES = int(os.environ.get("FUZZ_FRAMES", "3000"))
# The kernel under the test rig drops a tagged frame that is any shorter.
SHORTEST = 20
TELLING = 0, 1, 2, 4, 6, 8, 17, 41, 43, 44, 59, 60, 0x45, 0x46, 0x60, 0x7F, 0x81, 0xE0, 0xFE, 0xFF


@dataclass(frozen=True)
class Frame:
    data: bytes
    on: str = "eth1"

    def arriving(self, family):
        return self.data


def sound_frame(rng):
    """One that is forwarded, and the offsets of its IP headers."""
    family = rng.choice((V4, V6))
    inner = Packet(protocol=rng.choice((ICMP, TCP, 17, 59)), length=rng.choice((44, 60, 90)))
    count = rng.randint(1, 8)
    onward = Srh(("fc00:2::1",) * count, rng.choice((1, rng.randint(1, count))))
    ended = rng.choice((None, Srh(path(count), 0)))
    packet = rng.choice(
        (
            replace(inner, to=f"198.18.{rng.randrange(3)}.1"),
            replace(inner, to=f"198.18.{rng.randrange(4)}.1", only=V6, srh=ended),
            Packet(rng.choice((END, PSP, BINDING)), srh=onward, inner=rng.choice((inner, None))),
            Packet(DT46, srh=ended, inner=inner),
            Packet("fcbb:bb00:1:2::", srh=rng.choice((None, onward)), inner=inner),
        )
    )
    frame = replace(packet, on=rng.choice(("eth1", "eth1.100"))).arriving(family)
    layers = filter(None, (packet, packet.inner))
    return bytearray(frame), [len(frame) - len(each.ip(family)) for each in layers]


def mutated(rng):
    frame, headers = sound_frame(rng)
    for _ in range(rng.choice((0, 1, 1, 1, 2, 4))):
        field = rng.choice((*headers, headers[0] + 40)) + rng.randrange(10)
        at = rng.choice((field, field, field, rng.randrange(headers[0]), rng.randrange(len(frame))))
        at %= len(frame)
        near = frame[at] + rng.choice((-1, 1)) & 0xFF
        frame[at] = rng.choice((frame[at] ^ 1 << rng.randrange(8), near, rng.choice(TELLING)))
    if rng.random() < 0.3:
        del frame[rng.randrange(SHORTEST, len(frame)) :]
    elif rng.random() < 0.2:
        frame += rng.randbytes(rng.choice((1, 7, 40, 1400)))
    # Mending lengths and checksums lets the damage reach the later checks.
    for at in headers:
        if len(frame) < at + 20:
            break
        ipv4 = frame[at] >> 4 == 4
        if rng.random() < 0.4 and (length := len(frame) - at - (0 if ipv4 else 40)) >= 0:
            place = at + (2 if ipv4 else 4)
            frame[place : place + 2] = length.to_bytes(2, "big")
        if ipv4 and rng.random() < 0.8:
            mended = checksum(bytes(frame[at : at + 10] + frame[at + 12 : at + 20]))
            frame[at + 10 : at + 12] = mended.to_bytes(2, "big")
    return Frame(bytes(frame))


class MutatedFramesAreForwardedAsByLinuxOrPuntedUnchanged(Case):
    def run_steps(self):
        self.change(reference.STATE)
        rng = random.Random(SEED)
        frames = [mutated(rng) for _ in range(FRAMES)]
        risen, received = self.wire.observe(V6, frames)
        offloaded, lost = Counter(), []
        for frame in frames:
            linux, unchanged = reference.forwarded(frame.data), punted(V6, frame)
            if received[unchanged]:
                received[unchanged] -= 1
            elif linux and received[linux[1:]]:
                received[linux[1:]] -= 1
                offloaded[linux[0]] += 1
            else:
                lost.append(
                    f"sent {frame.data.hex()}, which Linux makes {linux and linux[2].hex()}"
                )
        strays = [f"port {port} got {frame.hex()}" for port, frame in +received]
        self.assertFalse(lost or strays, "\n".join((f"{len(lost)} wrong", *lost[:3], *strays[:3])))
        self.assertEqual(risen[Reason.FORWARDED], offloaded.total())
        self.assertEqual(len(offloaded), 9, offloaded)
        self.assertGreater(offloaded.total(), FRAMES // 4)
        print(f"{offloaded.total()} of {FRAMES} forwarded", end=" ")
