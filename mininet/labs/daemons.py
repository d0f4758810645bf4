"""Runs the distribution's own FRR and BIRD in a lab's routers.

Each router gets an /etc and a /run folder of its own for its daemon, in the mount namespace of its
shell. So `vtysh` and `birdc` work at the prompt with no flags, and the machine's are never read.
"""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from labs import settings
from labs.network import Network
from rig.waiting import until

FRR = "/usr/lib/frr"
_FRR_DAEMONS = ("zebra", "bgpd")


def start_frr(network: Network, name: str, config: str) -> None:
    settings.require(f"{FRR}/zebra", "frr")
    _make_private(network, name, "/etc/frr", "/run/frr", "/var/tmp")
    write = "cat > /etc/frr/frr.conf; : > /etc/frr/vtysh.conf; chown -R frr:frr /etc/frr /run/frr"
    _run(network, name, write, textwrap.dedent(config))
    # bgpd waits ten seconds to try again if zebra is not yet there.
    script = "".join(
        f"{FRR}/{daemon} --vty_port 0 --log stdout --log-level info & "
        f"until [ -S /run/frr/{daemon}.vty ]; do kill -0 $! || exit; sleep 0.1; done; "
        for daemon in _FRR_DAEMONS
    )
    _start(network, name, "frr", f"{script} wait", f"/run/frr/{_FRR_DAEMONS[-1]}.vty")
    _run(network, name, "vtysh --boot")


def start_bird(network: Network, name: str, config: str) -> None:
    settings.require("bird", "bird2")
    _make_private(network, name, "/etc/bird", "/run/bird")
    _run(network, name, "cat > /etc/bird/bird.conf", textwrap.dedent(config))
    _start(network, name, "bird", "bird -f", "/run/bird/bird.ctl")


def _make_private(network: Network, name: str, *folders: str) -> None:
    mounts = (f"mkdir -p {folder}; mount -t tmpfs private {folder}" for folder in folders)
    _run(network, name, "; ".join(mounts))


def _start(network: Network, name: str, daemon: str, script: str, socket: str) -> None:
    # A process that gives up root no longer dies with its parent. It does with its PID namespace.
    command = _inside(network, name, ["unshare", "--pid", "--kill-child", "sh", "-c", script])
    log = network.log_file(f"{name}-{daemon}")
    with log.open("ab") as output:
        child = network.nodes[name].start(command, output)
    network.undo.callback(child.wait)
    network.undo.callback(child.kill)

    def listening() -> bool:
        if child.poll() is not None:
            raise RuntimeError(f"{daemon} exited in {name}:\n{log.read_text()}")
        return Path(f"/proc/{network.mininet[name].pid}/root{socket}").exists()

    until(listening, f"{daemon} to start in {name}", 120)


def _run(network: Network, name: str, script: str, stdin: str = "") -> None:
    network.nodes[name].run(_inside(network, name, ["sh", "-ec", script]), stdin=stdin)


def _inside(network: Network, name: str, command: Sequence[str]) -> list[str]:
    return ["nsenter", f"--target={network.mininet[name].pid}", "--mount", *command]
