"""`python -m guest COMMAND...` runs a command under the distribution's kernel."""

import argparse
import sys
from pathlib import Path

from guest import machine
from guest.image import NoGuest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m guest", description=__doc__)
    parser.add_argument(
        "--share", action="append", default=[], type=Path, metavar="DIR", help="keep writes to DIR"
    )
    parser.add_argument("--timeout", type=float, metavar="S")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    for folder in options.share:
        if not folder.is_dir():
            parser.error(f"{folder} is not a directory")
    try:
        return machine.run(options.command, shared=options.share, timeout=options.timeout)
    except NoGuest as error:
        print(f"guest: {error}", file=sys.stderr)
        return 125


sys.exit(main())
