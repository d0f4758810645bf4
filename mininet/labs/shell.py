"""Starts p4runtime-shell on a switch of an open lab."""

import os
from pathlib import Path
from typing import NoReturn

from fibmirror.errors import FibmirrorError
from fibmirror.netlink import netns
from labs import registry
from rig import bmv2

PYTHON = Path(__file__).parents[2] / ".venv-shell/bin/python"
# Only the primary gets packet-in. The shell's own default would outbid the controller, and cut
# Linux off from ARP, ND and its routing protocols.
BACKUP_ELECTION_ID = "0,1"


def open_on(name: str | None) -> NoReturn:
    """Replaces this process by the shell, on the named router or else the lab's first switch."""
    routers = registry.newest()
    if not routers:
        raise FibmirrorError("no lab is open; run `make lab` in another terminal first")
    switches = [each for each, router in routers.items() if router.target == "bmv2"]
    if not switches:
        raise FibmirrorError("the open lab has no P4 switch; open it with `make lab TARGET=bmv2`")
    if name and name not in switches:
        raise FibmirrorError(f"the open lab has no switch {name!r} (it has {', '.join(switches)})")
    if not PYTHON.exists():
        raise FibmirrorError("p4runtime-shell is not installed; run `make .venv-shell/ready`")

    name = name or switches[0]
    print(f"On {name} as a backup controller: reads work, and writes are refused.", flush=True)
    flags = [f"--grpc-addr={bmv2.ADDRESS}", "--device-id=0", f"--election-id={BACKUP_ELECTION_ID}"]
    with netns.entered(Path(routers[name].namespace)):
        os.execv(PYTHON, [str(PYTHON), "-m", "p4runtime_sh", *flags])
