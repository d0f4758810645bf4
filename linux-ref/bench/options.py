"""Parses the flags that the benchmarks and the full-table check share."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from bench import generated, table
from bench.testbed import WrongAnswer
from bench.workload import Workload
from fibmirror.errors import FibmirrorError
from guest.image import NoGuest


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(sorted({positive(word.strip()) for word in text.split(",")}))


def frame_sizes(text: str) -> tuple[int, ...]:
    sizes = numbers(text)
    if not 64 <= sizes[0] <= sizes[-1] <= 1518:
        raise argparse.ArgumentTypeError(f"{text!r} has a size that is not from 64 to 1518")
    return sizes


def parser(program: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    source = made.add_mutually_exclusive_group()
    source.add_argument("--table", type=Path, metavar="FILE", help="one prefix a line; may be gzip")
    source.add_argument(
        "--routes",
        type=positive,
        default=generated.FULL_SIZE,
        metavar="N",
        help=f"the size of the generated table that stands in for a file ({generated.FULL_SIZE})",
    )
    made.add_argument("--seed", type=int, default=0, help="of every random choice (%(default)s)")
    made.add_argument("--trie-mib", type=positive, metavar="N", help="passed to `fibmirror run`")
    return made


def add_updates(made: argparse.ArgumentParser) -> None:
    made.add_argument(
        "--updates", type=Path, nargs="+", default=[], metavar="FILE", help="A or W, and a prefix"
    )


def workload(arguments: argparse.Namespace) -> Workload:
    if arguments.table:
        return Workload(table.read(arguments.table), arguments.seed)
    return Workload(generated.table(arguments.routes, arguments.seed), arguments.seed)


def controller_flags(arguments: argparse.Namespace) -> list[str]:
    return [f"--trie-mib={arguments.trie_mib}"] if arguments.trie_mib else []


def run(
    job: Callable[[argparse.Namespace], None], arguments: argparse.Namespace, name: str = "bench"
) -> int:
    """Runs a command's job, and turns what can go wrong into a line and an exit status."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if os.geteuid():
            raise FibmirrorError("network namespaces and BPF need privileges; run as root")
        job(arguments)
    except (FibmirrorError, WrongAnswer, NoGuest, RuntimeError, TimeoutError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
