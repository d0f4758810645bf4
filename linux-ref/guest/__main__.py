"""`python -m guest COMMAND...` runs a command under the distribution's kernel."""

import argparse
import sys
from pathlib import Path

from guest import machine, nics
from guest.image import SERIES, NoGuest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m guest", description=__doc__)
    parser.add_argument(
        "--share", action="append", default=[], type=Path, metavar="DIR", help="keep writes to DIR"
    )
    parser.add_argument("--timeout", type=float, metavar="S")
    parser.add_argument("--kernel", choices=SERIES, help="default: the newest")
    parser.add_argument(
        "--nics",
        action="append",
        default=[],
        choices=nics.MODELS,
        help="add two NICs that are joined to each other: nic0a and nic0b, then nic1a and so on",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    for folder in options.share:
        if not folder.is_dir():
            parser.error(f"{folder} is not a directory")
    try:
        return machine.run(
            options.command,
            shared=options.share,
            timeout=options.timeout,
            kernel=options.kernel,
            nics=options.nics,
        )
    except NoGuest as error:
        print(f"guest: {error}", file=sys.stderr)
        return 125


sys.exit(main())
