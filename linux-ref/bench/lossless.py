"""Finds the highest rate at which a router loses nothing, by binary search as in RFC 2544.

Run it on a tester with two interfaces cabled to the router. Frames leave by one, and are checked
and counted by XDP on the other.
"""

import argparse
import ipaddress
import random
import re
import secrets
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import Path

from bench import bpf, frames, layout, names, offered, options, results
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import WrongAnswer
from fibmirror.errors import FibmirrorError
from fibmirror.netlink import links
from fibmirror.netlink.framing import Netlink
from fibmirror.targets.xdp import attach
from rig.waiting import until

# As in tally.bpf.c.
FIELDS = ("trial", "length", "ipv6", "right", "wrong")
_MARK = struct.Struct("=I4s")
_ETHERNET_BYTES = 14
LOWEST_RATE = 1000
MOST_FLOWS = 65_536
_STRAGGLER_SECONDS = 0.5


class TrialResult(Enum):
    CLEAN = "none lost"
    LOSS = "loss"
    BEHIND = "the sender fell behind"


def search(
    trial: Callable[[int], TrialResult], most: int, precision: float
) -> tuple[int, TrialResult]:
    """The highest clean rate, or 0, and the outcome of the nearest trial above it."""
    if (above := trial(most)) is TrialResult.CLEAN:
        return most, above
    clean, failed = 0, most
    while failed - clean > max(precision * failed, 1) and failed > LOWEST_RATE:
        rate = max((clean + failed) // 2, LOWEST_RATE)
        if (outcome := trial(rate)) is TrialResult.CLEAN:
            clean = rate
        else:
            failed, above = rate, outcome
    return clean, above


class Tester:
    def __init__(self, arguments: argparse.Namespace, own_mac: str, tally: memoryview) -> None:
        self._given = arguments
        self._own_mac = own_mac
        self._tally = tally
        network = arguments.destinations
        self.family = TableFamily.IPV4 if network.version == 4 else TableFamily.IPV6
        chance = random.Random(0)
        self._destinations = [
            int(network[chance.randrange(network.num_addresses)]) for _ in range(arguments.flows)
        ]

    def frame(self, size: int, destination: int = 0, trial: int = 0) -> bytes:
        mark = _MARK.pack(trial, self.family.pack(destination)[-4:])
        return frames.udp(
            self.family,
            destination,
            frames.filled(self.family, mark, size),
            to_mac=self._given.router_mac,
            from_mac=self._own_mac,
            source=str(self._given.source),
        )

    def trial(self, size: int, rate: int) -> TrialResult:
        given, tally = self._given, self._tally
        # So that neither an earlier trial's stragglers nor other traffic can hide a loss.
        trial = secrets.randbits(32)
        flows = [self.frame(size, destination, trial) for destination in self._destinations]
        settings = trial, len(flows[0]) - _ETHERNET_BYTES, self.family is TableFamily.IPV6, 0, 0
        for place, value in enumerate(settings):
            tally[place] = value
        if given.vlan:
            flows = [frames.tagged(frame, given.vlan) for frame in flows]

        sent, kept_pace = offered.offer(given.send, flows, rate, given.seconds, given.senders)
        with suppress(TimeoutError):
            until(lambda: self._count("right") >= sent, "stragglers", _STRAGGLER_SECONDS)
        right, wrong = self._count("right"), self._count("wrong")
        if wrong:
            raise WrongAnswer(f"{wrong:,} packets came back with a wrong TTL, checksum or address")
        if right > sent:
            raise WrongAnswer(f"{right:,} packets came back of {sent:,}, so some were duplicated")
        outcome = (
            TrialResult.LOSS
            if right < sent
            else TrialResult.CLEAN
            if kept_pace
            else TrialResult.BEHIND
        )
        print(
            f"  {rate:>11,} a second: {right:,} of {sent:,} came back; {outcome.value}", flush=True
        )
        return outcome

    def _count(self, field: str) -> int:
        return self._tally[FIELDS.index(field)]


@contextmanager
def _tester(arguments: argparse.Namespace) -> Iterator[Tester]:
    with Netlink() as channel, closing(bpf.opened("tally")) as programs:
        bodies = [links.existing(channel, name) for name in (arguments.send, arguments.receive)]
        sender, receiver = map(links.decode_link, bodies)
        for link in (sender, receiver):
            if not (link.mac and link.up and link.carrier):
                raise FibmirrorError(
                    f"{link.name} is not an Ethernet link that is up, with carrier"
                )
        if attach.attached(bodies[1]):
            raise FibmirrorError(
                f"{receiver.name} runs an XDP program; receive on a link with none"
            )
        programs.load()
        with (
            programs.map_memory("tally.bss", 8 * len(FIELDS)) as memory,
            memoryview(memory).cast("Q") as tally,
        ):
            mode = _attach(channel, receiver.index, programs.program_fd("count_trial"))
            try:
                # Many drivers reset the link to attach a program.
                until(partial(_has_carrier, channel, receiver.name), f"{receiver.name}'s carrier")
                print(f"Counting on {receiver.name} by {mode} XDP.")
                yield Tester(arguments, sender.mac.hex(":"), tally)
            finally:
                attach.set_program(channel, receiver.index, -1, mode)


def _attach(channel: Netlink, index: int, program_fd: int) -> str:
    for mode in (attach.NATIVE, attach.GENERIC):
        try:
            attach.set_program(channel, index, program_fd, mode)
        except OSError as error:
            cause = error.strerror
        else:
            return mode
    raise FibmirrorError(f"cannot attach XDP to the receiving link: {cause}")


def _has_carrier(channel: Netlink, name: str) -> bool:
    return links.decode_link(links.existing(channel, name)).carrier


def _measure(tester: Tester, size: int, arguments: argparse.Namespace) -> Row:
    row = Row(f"{tester.family.label} forwarding with no loss", "kpps", True, part=names.LOSSLESS)
    row.axis, row.point = "bytes with the FCS", size
    row.workload = f"{arguments.flows:,} flows, in trials of {arguments.seconds:g} s"
    for number in range(1, arguments.runs + 1):
        print(f"{size}-byte frames, search {number} of {arguments.runs}")
        rate, above = search(
            partial(tester.trial, size), arguments.max_rate, arguments.precision / 100
        )
        if not rate:
            raise FibmirrorError(
                f"no rate was free of loss; check --router-mac, and that {arguments.destinations} "
                f"is routed to {arguments.receive}"
                if above is TrialResult.LOSS
                else f"{arguments.send} could not be fed steadily at any rate; use an idle tester"
            )
        row.add(OURS, rate / 1000)
        limit = {TrialResult.CLEAN: "--max-rate", TrialResult.BEHIND: "the sender"}.get(above)
        note = f"At {size} bytes the limit was {limit}, so the router can do more."
        if limit and note not in row.notes:
            row.notes.append(note)
    return row


def job(arguments: argparse.Namespace) -> None:
    if arguments.source.version != arguments.destinations.version:
        raise FibmirrorError("--source and --destinations must be of one family")
    if arguments.max_rate < LOWEST_RATE:
        raise FibmirrorError(f"--max-rate must be at least {LOWEST_RATE:,}")
    for name, most in (("flows", MOST_FLOWS), ("vlan", 4094), ("precision", 50), ("senders", 256)):
        if getattr(arguments, name) > most:
            raise FibmirrorError(f"--{name} can be at most {most:,}")
    results.check_writable(arguments.json)
    run = results.begin({name: str(value) for name, value in vars(arguments).items()})
    with _tester(arguments) as tester:
        sizes = {len(tester.frame(size)) + frames.FCS_BYTES for size in arguments.frame_sizes}
        for size in sorted(sizes):
            run.rows.append(_measure(tester, size, arguments))
            results.save(arguments.json, run)
    print(*(f"\n{grid.markdown()}" for grid in layout.of_part(run.rows)))
    print(f"\nThe samples are in {arguments.json}.")


def _mac(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a MAC such as 02:00:00:00:00:01")
    return text


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 and up to 3600 seconds")


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="python -m bench.lossless", description=__doc__)
    required: tuple[tuple[str, Callable[[str], object], str, str], ...] = (
        ("--send", str, "LINK", "the tester's link to the router"),
        ("--receive", str, "LINK", "the one by which the packets come back"),
        ("--router-mac", _mac, "MAC", "of the router's port behind --send"),
        ("--source", ipaddress.ip_address, "ADDRESS", "of every packet"),
        ("--destinations", ipaddress.ip_network, "PREFIX", "which the router leads to --receive"),
    )
    for flag, kind, metavar, meaning in required:
        made.add_argument(flag, type=kind, metavar=metavar, help=meaning, required=True)
    for flag, default, meaning in (
        ("--flows", 4096, "random destinations"),
        ("--vlan", 0, "a tag for the frames"),
        ("--max-rate", 14_880_952, "packets a second at which the search starts"),
        ("--precision", 1, "per cent of the rate within which it ends"),
        ("--senders", 1, "sending threads"),
        ("--runs", 5, "searches for each size"),
    ):
        described = f"{meaning} ({default or 'none'})"
        made.add_argument(flag, type=options.positive, default=default, metavar="N", help=described)
    made.add_argument("--seconds", type=_seconds, default=2.0, metavar="S", help="of a trial (2)")
    made.add_argument(
        "--frame-sizes",
        type=options.frame_sizes,
        default=(64,),
        metavar="N,N",
        help="with the FCS (64)",
    )
    made.add_argument(
        "--json", type=Path, default=results.PROJECT / "build/lossless.json", metavar="FILE"
    )
    return made


if __name__ == "__main__":
    sys.exit(options.run(job, parser().parse_args()))
