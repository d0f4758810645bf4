"""Implements `lab`, which runs a topology file in Mininet."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fibmirror.errors import BadSettings


def lab(
    file: Annotated[Path, Argument(help="A topology.json of the P4 tutorials.")],
    target: Annotated[
        str | None, Option(metavar="bmv2|xdp", help="Default: bmv2 if it is installed.")
    ] = None,
    p4: Annotated[Path | None, Option(metavar="DIR", help="Your .p4 files.")] = None,
    entries: Annotated[
        Path | None,
        Option(metavar="FILE", help="Entries for every switch, in place of its runtime_json."),
    ] = None,
    pcap: Annotated[bool, Option("--pcap", help="Capture every cable into pcaps/.")] = False,
    log: Annotated[bool, Option("--log", help="Keep logs and BMv2's traces in logs/.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where those two folders go.")] = Path(),
) -> None:
    """Run a topology in Mininet, and open its prompt or run the commands on standard input."""
    from fibmirror.mininet import installation

    installation.load_mininet()
    from fibmirror.mininet.lab import session, settings

    chosen = settings.choose_target(target or ("bmv2" if p4 or entries else None))
    if chosen == "xdp" and (p4 or entries):
        raise BadSettings("--p4 and --entries are for BMv2; leave them out, or use --target bmv2")
    if chosen == "xdp" and not target:
        print(session.ON_XDP)
    session.run(file, settings.LabSettings(chosen, out, pcap, log, entries=entries), p4)
