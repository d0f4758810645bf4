"""What a router did with one probe, in a form that can be compared and put into words."""

from dataclasses import dataclass

from differential.probe import ICMPV6, IPV4, VLAN, Probe

# Linux sends a source one of these a second, whatever the namespace's settings say (ip_error).
RATIONED = frozenset({"icmp:3/0", "icmp:3/1", "icmp:3/13"})
_REDIRECTS = ((4, 5), (6, 137))


@dataclass(frozen=True, order=True)
class Frame:
    link: str
    data: bytes

    @property
    def _start(self) -> int:
        return 18 if self.data[12:14] == VLAN.to_bytes(2, "big") else 14

    @property
    def packet(self) -> bytes:
        return self.data[self._start :]

    @property
    def family(self) -> int:
        return 4 if self.data[self._start - 2 : self._start] == IPV4.to_bytes(2, "big") else 6

    @property
    def interface(self) -> str:
        if self._start == 14:
            return self.link
        return f"{self.link}.{int.from_bytes(self.data[14:16], 'big') & 0xFFF}"

    @property
    def mac(self) -> str:
        return self.data[:6].hex(":")

    def answer(self, probe: Probe) -> tuple[int, int] | None:
        """The ICMP type and code, if the router wrote this packet and did not just pass it on."""
        packet = self.packet
        if self.family == 4:
            addresses, is_icmp, start = packet[12:20], packet[9] == 1, (packet[0] & 15) * 4
        else:
            addresses, is_icmp, start = packet[8:40], packet[6] == ICMPV6, 40
        if is_icmp and addresses != probe.addresses():
            return packet[start], packet[start + 1]
        return None

    def is_redirect(self, probe: Probe) -> bool:
        answer = self.answer(probe)
        return answer is not None and (self.family, answer[0]) in _REDIRECTS

    def masked(self, probe: Probe) -> "Frame":
        """Clears the random id of the router's own IPv4 ICMP, and the checksum that covers it."""
        if self.family == 6 or not self.answer(probe):
            return self
        data = bytearray(self.data)
        for field in (self._start + 4, self._start + 10):
            data[field : field + 2] = b"\0\0"
        return Frame(self.link, bytes(data))


@dataclass(frozen=True)
class Outcome:
    probe: Probe
    frames: tuple[Frame, ...]
    # The frame as the router's kernel received it, if it did.
    delivered: bytes | None

    @property
    def passed_on(self) -> list[Frame]:
        """The probe itself, or its fragments."""
        return [frame for frame in self.frames if not frame.answer(self.probe)]

    @property
    def who(self) -> str:
        return "dataplane" if self.delivered is None else "kernel"

    def comparable(self, redirects: bool = False) -> list[Frame]:
        """Linux limits redirects by the clock, so they count only where a case asks for one."""
        frames = [f for f in self.frames if redirects or not f.is_redirect(self.probe)]
        return sorted(frame.masked(self.probe) for frame in frames)

    def words(self, redirects: bool = False) -> str:
        """Such as `e1`, `e1.100`, `e1+e1` for two fragments, `icmp:11/0`, or `nothing`."""
        words = []
        for frame in self.comparable(redirects):
            answer = frame.answer(self.probe)
            if frame.is_redirect(self.probe):
                words.append("redirect")
            else:
                words.append("icmp:{}/{}".format(*answer) if answer else frame.interface)
        return "+".join(sorted(words)) or "nothing"

    def __str__(self) -> str:
        frames = [f"\n    {frame.link} {frame.data[:96].hex()}" for frame in self.frames]
        return self.words(redirects=True) + "".join(frames)
