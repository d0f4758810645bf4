"""Sends probes to an address, or with no address prints each one that arrives, as JSON."""

import json
import socket
import struct
import sys
import time
from contextlib import suppress

PORT, COUNT, RATE, FLOWS, SIZE = 9555, 1200, 400, 32, 1400
RECORD = struct.Struct("!6sHI")


def send(address: str) -> None:
    flows = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(FLOWS)]
    for number in range(COUNT):
        flows[number % FLOWS].sendto(number.to_bytes(SIZE, "big"), (address, PORT))
        time.sleep(1 / RATE)


def listen() -> None:
    sink = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sink.bind(("", PORT))
    sink.settimeout(30)
    print("ready", flush=True)
    with suppress(TimeoutError):
        while probe := sink.recv(2000):
            sink.settimeout(2)
            # The last hop's record is the first in the packet.
            records = reversed(list(RECORD.iter_unpack(probe[:-SIZE])))
            hops = [(mac.hex(":"), depth, wait) for mac, depth, wait in records]
            print(json.dumps([int.from_bytes(probe[-SIZE:], "big"), hops]))


send(sys.argv[1]) if sys.argv[1:] else listen()
