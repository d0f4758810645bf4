"""`make p4` and `make tofino`."""

import argparse
import sys

from fibmirror.errors import FibmirrorError
from p4build import bmv2, reasons

parser = argparse.ArgumentParser(prog="p4build", description=__doc__)
parser.add_argument("target", choices=("bmv2", "tofino"))
parser.add_argument("--p4c", default="p4c")
arguments = parser.parse_args()

reasons.write()
work = reasons.ROOT / "build" / arguments.target
try:
    bmv2.build(arguments.p4c, work)
except FibmirrorError as error:
    sys.exit(f"p4build: {error}")
