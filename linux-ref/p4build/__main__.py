"""`make p4` and `make tofino`."""

import argparse
import sys

from fibmirror.errors import FibmirrorError
from p4build import bmv2, reasons, tofino

parser = argparse.ArgumentParser(prog="p4build", description=__doc__)
parser.add_argument("target", choices=("bmv2", "tofino"))
parser.add_argument("--p4c", default="p4c")
arguments = parser.parse_args()

reasons.write()
work = reasons.ROOT / "build" / arguments.target
try:
    if arguments.target == "bmv2":
        bmv2.build(arguments.p4c, work)
    else:
        report = tofino.build(arguments.p4c, work)
        tofino.REPORT.write_text(report)
        print(report)
except FibmirrorError as error:
    sys.exit(f"p4build: {error}")
