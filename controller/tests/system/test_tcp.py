"""Runs real stacks on veths. Where checksums are left unfinished, ping works and TCP does not."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

DATA = random.Random(1).randbytes(300_000)


@pytest.mark.parametrize("address", ["10.0.2.2", "fc00:2::2"])
def test_a_tcp_transfer_completes_in_the_data_plane(net, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with net.hosts[2].entered():
        server = socket.create_server((address, 0), family=family)
    plane, kernel = net.router.forwarded(), net.namespace.kernel_forwarded()
    with net.hosts[1].entered():
        client = socket.create_connection(server.getsockname()[:2], timeout=60)
    with server, client, server.accept()[0] as accepted, ThreadPoolExecutor() as pool:
        accepted.settimeout(60)
        sending = pool.submit(client.sendall, DATA)
        with accepted.makefile("rb") as stream:
            assert stream.read(len(DATA)) == DATA
        sending.result()
    assert net.router.forwarded() - plane >= len(DATA) / 1500
    assert net.namespace.kernel_forwarded() == kernel
