"""Opens the prompt on a lab of the checkout, and lets other terminals find its routers."""

from rich.console import Console

from fibmirror.mininet.lab import prompt
from labs import registry
from labs.demo import Lab
from labs.network import Network


def run(lab: Lab, network: Network, record: registry.Record, console: Console) -> None:
    record.announce(
        {
            name: registry.OpenRouter(each.target, str(each.namespace.path), str(each.api_socket))
            for name, each in network.routers.items()
        }
    )
    router = next(iter(network.routers))
    console.print("\nTry these. Ctrl-D ends the lab.")
    curl = f"{router} curl --unix-socket {registry.socket_link(router)} http://lab/v1/status"
    for line in (*lab.hints, f"{router} fibmirror status", curl):
        console.print(f"    {line}", style="cyan", markup=False)
    prompt.run(network, record.update)
