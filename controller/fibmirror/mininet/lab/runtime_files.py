"""Finds each switch's `runtime_json`, and decides whether the lab's pipeline can take it.

The tutorials' own files fill the routing tables of the tutorials' programs. Such a topology must
still open, so a file that cannot be used is left out whole, with a warning that says why.
"""

import os
from pathlib import Path

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.lab.settings import LabSettings
from fibmirror.mininet.lab.topology import Topology


def usable(topology: Topology, settings: LabSettings) -> tuple[dict[str, Path], list[str]]:
    """The entries file of each switch that has one, and the warnings about the others."""
    if not topology.runtime_files:
        return {}, []
    if settings.target != "bmv2" or settings.entries:
        why = f"{settings.entries} takes its place" if settings.entries else "XDP has no P4 tables"
        return {}, [f"the runtime_json of {', '.join(topology.runtime_files)} is not used: {why}"]
    # These import gRPC, which other labs need not wait for.
    from fibmirror.targets.p4runtime import entries_file, program
    from fibmirror.targets.p4runtime.wire import Schema

    schema = Schema(program.P4Program.load(settings.pipeline or program.BMV2).p4info)
    files, warnings = {}, []
    for switch, given in topology.runtime_files.items():
        try:
            path = _find(given, topology.folder)
            entries_file.read(path, schema)
            files[switch] = path
        except FibmirrorError as error:
            warnings.append(f"{switch} starts without its runtime_json: {error}")
    return files, warnings


def _find(given: object, folder: Path) -> Path:
    """The tutorials start from the exercise's folder, which is the current one or the parent."""
    if not isinstance(given, str):
        raise FibmirrorError(f"{given!r} is not the name of a file, in quotes")
    places = list(dict.fromkeys((folder, Path.cwd(), folder.parent)))
    for place in places:
        if os.path.isfile(path := place / given.strip().replace("\\", "/")):
            return path
    raise FibmirrorError(f"there is no file {given} in {' or '.join(map(str, places))}")
