"""Tells systemd that the service is ready: see sd_notify(3)."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Does nothing unless systemd started us."""
    if not (name := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
        try:
            channel.sendto(state.encode(), "\0" + name[1:] if name.startswith("@") else name)
        except OSError as error:
            log.warning("could not tell systemd %s: %s", state, error.strerror)
