"""Gives a guest's command our standard input, and a terminal if we have one."""

import os
import select
import shlex
import socket
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_STDIN = 0


def wrap(command: Sequence[str | Path]) -> Sequence[str | Path]:
    if not os.isatty(_STDIN):
        return command
    columns, rows = os.get_terminal_size(_STDIN)
    line = f"stty cols {columns} rows {rows}; exec {shlex.join(map(str, command))}"
    return ["script", "--quiet", "--return", "--command", line, "/dev/null"]


@contextmanager
def typing_into(port: socket.socket) -> Iterator[None]:
    """Passes our input on. Keys such as Ctrl-C are then for the guest's terminal to act on."""
    saved = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None
    if saved:
        tty.setraw(_STDIN, termios.TCSANOW)
    threading.Thread(target=_copy, args=(port,), daemon=True).start()
    try:
        yield
    finally:
        if saved:
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, saved)
            os.set_blocking(_STDIN, True)


def _copy(port: socket.socket) -> None:
    with suppress(OSError):
        # QEMU makes its output non-blocking, and on a terminal that is our input too.
        while select.select([_STDIN], [], []) and (keys := os.read(_STDIN, 4096)):
            port.sendall(keys)
    with suppress(OSError):
        port.shutdown(socket.SHUT_WR)
