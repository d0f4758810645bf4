"""Opens the Mininet prompt on a running lab."""

from mininet.cli import CLI
from mininet.log import setLogLevel
from rich.console import Console

from labs import registry
from labs.demo import Lab
from labs.network import Network


def run(lab: Lab, network: Network, record: registry.Record, console: Console) -> None:
    class Prompt(CLI):  # type: ignore[misc]
        def postcmd(self, stop: bool, _line: str) -> bool:
            record.update()
            return stop

    record.announce(
        {
            name: registry.OpenRouter(each.target, str(each.namespace.path), str(each.api.address))
            for name, each in network.routers.items()
        }
    )
    router = next(iter(network.routers))
    console.print("\nTry these. Ctrl-D ends the lab.")
    curl = f"{router} curl --unix-socket {registry.socket_link(router)} http://lab/v1/status"
    for line in (*lab.hints, f"{router} fibmirror status", curl):
        console.print(f"    {line}", style="cyan", markup=False)
    setLogLevel("output")
    Prompt(network.mininet)
