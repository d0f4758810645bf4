"""Replays a day of BGP updates on a full table, under traffic, while it causes faults."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

from bench import generated, options, updates
from bench.loading import resident_bytes
from bench.testbed import WrongAnswer
from bench.updates import Update
from bench.workload import Workload
from chaos.arena import Arena
from chaos.episode import Episode, EpisodeCounts
from chaos.faults import Fault
from fibmirror.errors import FibmirrorError
from rig import bmv2

MIB = 1 << 20
_FAULTS_IN_AN_EPISODE = 34
_SMALL_FAULTS = Fault.CABLE, Fault.LINK, Fault.OVERRUN
# What an allocator keeps of a dump's memory differs from one dump to the next.
_LEVEL_RATIO, _LEVEL_SLACK = 1.1, 16 * MIB
_FREED_IN_A_SECOND = 128 * MIB


def _calm(episodes: int) -> int:
    """How many of the last episodes end no process, so that a leak has time to show."""
    return max(episodes // 3, 2)


def scripts(count: int, chance: Random) -> list[list[Fault]]:
    episodes = max(math.ceil(count / _FAULTS_IN_AN_EPISODE), 3)
    found = []
    for number in range(episodes):
        size = len(range(number, count, episodes))
        endings = []
        if number < episodes - _calm(episodes):
            endings = [Fault.SIGKILL, Fault.SIGTERM, Fault.SIGKILL] * 2
            del endings[size // 2 :]
        script = endings + [_SMALL_FAULTS[n % 3] for n in range(size - len(endings))]
        chance.shuffle(script)
        # Losses are excused from a switch's restart until the sync, so that comes late.
        if endings and not number % 2:
            small = [n for n, each in enumerate(script) if each in _SMALL_FAULTS]
            script[chance.choice(small[len(small) * 2 // 3 :])] = Fault.SWITCH
        found.append(script)
    return found


def _memory(arena: Arena) -> dict[str, int]:
    router = arena.router
    assert router.controller
    # A sync ends before its dump has been freed, which takes longer the more there is.
    readings = [resident_bytes(router.controller.pid)]
    for _ in range(readings[0] // _FREED_IN_A_SECOND):
        time.sleep(1)
        readings.append(resident_bytes(router.controller.pid))
    found = {"controller": min(readings)}
    if router.switch:
        return found | {"switch": resident_bytes(router.switch.pid)}
    return found | {"trie": router.status()["memory"]["trie_bytes"]}


def _show(memory: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / MIB:.0f} MiB" for name, size in memory.items())


def run(arena: Arena, day: Sequence[Update], count: int) -> EpisodeCounts:
    """Raises WrongAnswer at the first thing that does not hold."""
    tally, plan = EpisodeCounts(), scripts(count, arena.chance)
    with Episode(arena, tally) as first:
        arena.router.stop_controller()
    print(f"  a restart takes {first.recovery:.1f} s; {_show(_memory(arena))}", flush=True)
    readings = []
    for number, script in enumerate(plan):
        began = time.monotonic()
        part = day[number * len(day) // len(plan) : (number + 1) * len(day) // len(plan)]
        with Episode(arena, tally, part) as episode:
            # So a controller is ended at any point of its start, and sometimes after it.
            episode.play(script, 1.5 * first.recovery)
        readings.append(_memory(arena))
        print(
            f"  episode {number + 1} of {len(plan)}: {len(script)} faults, {len(part):,} updates, "
            f"{time.monotonic() - began:.0f} s; {_show(readings[-1])}",
            flush=True,
        )
    arena.verify()
    require_level(readings[-_calm(len(plan))], readings[-1])
    return tally


def require_level(before: dict[str, int], after: dict[str, int]) -> None:
    """Both are of the same processes, whose heaps have been through dumps already."""
    for name, size in after.items():
        if size > before[name] * _LEVEL_RATIO + _LEVEL_SLACK:
            raise WrongAnswer(
                f"the {name} grew from {before[name] / MIB:.0f} to {size / MIB:.0f} MiB"
            )


def _inputs(arguments: argparse.Namespace) -> tuple[Workload, list[Update]]:
    files = arguments.updates
    if arguments.data and not (arguments.table or arguments.routes):
        for table in sorted(arguments.data.glob("table-*")):
            date = table.name.removeprefix("table-").partition(".")[0]
            if same_day := sorted(arguments.data.glob(f"updates-{date}*")):
                arguments.table, files = table, arguments.updates or same_day
        if not arguments.table:
            print(f"{arguments.data} has no table-DATE and updates-DATE files of one day.")
    arguments.routes = arguments.routes or generated.FULL_SIZE
    day = updates.read(files)
    workload = options.workload(arguments)
    day = day or updates.generate(workload.routes, arguments.seed)
    source = " and ".join(path.name for path in files) or "generated"
    print(f"{workload.describe()}\n{source}: {len(day):,} updates", flush=True)
    return workload, day


def _job(arguments: argparse.Namespace) -> None:
    if arguments.target == "bmv2" and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use --target xdp")
    if not (arguments.target or bmv2.installed()):
        print(f"{bmv2.PROGRAM} is not on PATH, so only XDP is run.")
    workload, day = _inputs(arguments)
    for target in (
        [arguments.target] if arguments.target else ["xdp", "bmv2"][: 1 + bmv2.installed()]
    ):
        print(f"{target}, seed {arguments.seed}:", flush=True)
        flags = options.controller_flags(arguments) if target == "xdp" else []
        flags += ["--compress"] * arguments.compress
        with Arena(target, workload, arguments.seed, flags, arguments.capacity) as arena:
            try:
                tally = run(arena, day, arguments.faults)
            except (WrongAnswer, FibmirrorError, TimeoutError):
                print(*arena.router.log().splitlines()[-30:], sep="\n", file=sys.stderr)
                raise
        spared = "lost" if arguments.capacity else "punted or lost"
        kinds = ", ".join(f"{tally.faults[fault]} {fault.value}" for fault in Fault)
        print(
            f"  {tally.faults.total()} faults ({kinds}) during {tally.updates:,} updates\n"
            f"  {tally.packets:,} packets, none by a wrong route; {tally.punted:,} punted and "
            f"{tally.lost:,} lost; none of the {tally.protected:,} on unchanged routes "
            f"was {spared}\n"
            f"Everything held on {target}: verify is clean and memory is level.",
            flush=True,
        )


if __name__ == "__main__":
    parser = options.parser("chaos", __doc__)
    parser.set_defaults(routes=None)
    parser.add_argument("--target", choices=("xdp", "bmv2"), help="both unless given")
    parser.add_argument("--faults", type=options.positive, default=200, metavar="N")
    parser.add_argument("--compress", action="store_true", help="passed to `fibmirror run`")
    parser.add_argument(
        "--capacity", type=options.positive, metavar="N", help="of each family's table of routes"
    )
    options.add_updates(parser)
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="holds table-DATE and updates-DATE files"
    )
    sys.exit(options.run(_job, parser.parse_args(), "chaos"))
