"""Traffic between a lab's hosts. Each function raises Disproved unless all of it arrives intact."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

from labs.proof import Disproved
from rig.namespace import Namespace

PATIENCE = 20
PORT = 5001
FIRST_SOURCE_PORT = 20000


def answers(host: Namespace, address: str) -> bool:
    return host.run(f"ping -n -c 1 -W 1 {address}", check=False).returncode == 0


def ping(host: Namespace, address: str, count: int) -> None:
    # One at a time: a single ping process sends extra requests when a reply is slow.
    for number in range(1, count + 1):
        if host.run(f"ping -n -c 1 -W {PATIENCE} {address}", check=False).returncode:
            raise Disproved(f"ping {number} of {count} to {address} got no reply")


def traceroute(host: Namespace, address: str) -> list[str]:
    """The address that answered at each hop."""
    report = host.run(f"traceroute -n -q 1 -N 1 -m 8 -w {PATIENCE},0,0 {address}").stdout
    return [line.split()[1] for line in report.splitlines()[1:]]


def send_flows(
    sender: Namespace, source: str, receiver: Namespace, address: str, flows: int
) -> None:
    """Sends one UDP datagram from each of `flows` ports, in step, so that no queue overflows."""
    with _bound(receiver, socket.SOCK_DGRAM, address, PORT) as sink:
        for flow in range(flows):
            message = f"flow {flow}".encode()
            with _bound(sender, socket.SOCK_DGRAM, source, FIRST_SOURCE_PORT + flow) as origin:
                origin.sendto(message, (address, PORT))
            try:
                arrived = sink.recv(2048)
            except TimeoutError:
                raise Disproved(f"flow {flow + 1} of {flows} did not reach {address}") from None
            if arrived != message:
                raise Disproved(f"{address} received {arrived!r} in place of {message!r}")


def transfer(sender: Namespace, source: str, receiver: Namespace, address: str, size: int) -> None:
    """Sends `size` random bytes over TCP, and closes the connection from both ends."""
    sent = random.randbytes(size)
    with (
        _bound(receiver, socket.SOCK_STREAM, address, PORT) as listener,
        _bound(sender, socket.SOCK_STREAM, source, 0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        listener.listen()
        receiving = pool.submit(_receive_all, listener)
        try:
            client.connect((address, PORT))
            client.sendall(sent)
            client.shutdown(socket.SHUT_WR)
            received = receiving.result()
            client.recv(1)
        except OSError as error:
            raise Disproved(f"the TCP transfer to {address} failed: {error}") from None
    if received != sent:
        raise Disproved(f"the {len(received)} bytes received differ from the {size} sent")


def _receive_all(listener: socket.socket) -> bytes:
    connection, _ = listener.accept()
    connection.settimeout(PATIENCE)
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def _bound(host: Namespace, kind: socket.SocketKind, address: str, port: int) -> socket.socket:
    with host.entered():
        endpoint = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    endpoint.settimeout(PATIENCE)
    endpoint.bind((address, port))
    return endpoint
