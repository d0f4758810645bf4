"""Parses an address to listen at, which is `unix:PATH` or `HOST:PORT`."""

import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

from fibmirror.errors import BadSettings, FibmirrorError
from fibmirror.netlink import netns

RUN_DIRECTORY = Path("/run/fibmirror")
_LONGEST_PATH = 107
_HOST = re.compile("[!-~]{1,255}")
_HOST_NAME = re.compile(r"([\w-]+\.)*(?!\d+\.?$|0x)[\w-]+\.?", re.IGNORECASE)

Address = Path | tuple[str, int]


def namespace_file(suffix: str) -> Path:
    """A file that belongs to the caller's network namespace."""
    return RUN_DIRECTORY / f"{netns.OWN.stat().st_ino}{suffix}"


def lock_file(suffix: str) -> IO[str]:
    try:
        RUN_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        return namespace_file(suffix).open("w")
    except OSError as error:
        raise FibmirrorError(
            f"cannot write in {RUN_DIRECTORY}: {error.strerror}; run as root or with sudo"
        ) from None


def host_and_port(text: str) -> tuple[str, int] | None:
    host, _, port = text.rpartition(":")
    if (
        _HOST.fullmatch(host)
        and port.isascii()
        and port.isdigit()
        and len(port) < 6
        and 0 < int(port) < 65536
    ):
        return host.strip("[]"), int(port)
    return None


def for_collector(text: str) -> tuple[str, int]:
    """Reads `--sflow` strictly, since nothing answers to show that UDP goes to the wrong host.

    The resolver would take 192.0.2 for 192.0.0.2, and 2001:db8::1:9 may lack its port.
    """
    if found := host_and_port(text):
        with suppress(ValueError):
            if ipaddress.ip_address(found[0]).version == 4 or text.startswith("["):
                return found
        if _HOST_NAME.fullmatch(found[0]):
            return found
    raise FibmirrorError(
        f"--sflow {text} is not HOST:PORT; write 192.0.2.9:6343 or [2001:db8::9]:6343"
    )


def for_fpm(text: str) -> tuple[str, int]:
    """Reads `--fpm`. A name could stand for several addresses, so only localhost is taken."""
    if found := host_and_port(text):
        with suppress(ValueError):
            own = ipaddress.ip_address("127.0.0.1" if found[0] == "localhost" else found[0])
            if own.version == 4 or text.startswith("["):
                return str(own), found[1]
    raise FibmirrorError(f"--fpm {text} is not IP:PORT; write 127.0.0.1:2620 or [::1]:2620")


def parse(text: str | None) -> Address:
    """Reads `--api`, else FIBMIRROR_API, else gives this namespace's own socket."""
    text = text or os.environ.get("FIBMIRROR_API")
    if not text:
        return namespace_file(".sock")
    if address := _unix_path(text) or host_and_port(re.sub("^https?://|/$", "", text)):
        return address
    raise BadSettings(f"{text!r} is not an API address; write unix:PATH or HOST:PORT")


def for_p4runtime(text: str) -> Address:
    """Reads `--p4runtime-listen`. A path is made absolute, for a process that runs elsewhere."""
    if path := _unix_path(text):
        return _unix_path(f"unix:{path.absolute()}") or path
    if address := host_and_port(text):
        with suppress(ValueError):
            host = "127.0.0.1" if address[0] == "localhost" else address[0]
            return str(ipaddress.ip_address(host)), address[1]
    raise BadSettings(
        f"--p4runtime-listen {text} is not unix:PATH or IP:PORT; write unix:{RUN_DIRECTORY}/p4.sock"
    )


def _unix_path(text: str) -> Path | None:
    if not text.startswith("unix:") or text == "unix:" or "\0" in text:
        return None
    path = Path(re.sub("^unix:(//(?=/))?", "", text))
    if len(bytes(path)) > _LONGEST_PATH:
        raise BadSettings(f"{text} is too long; a socket's path has up to {_LONGEST_PATH} bytes")
    return path


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def show(address: Address) -> str:
    if isinstance(address, Path):
        return f"unix:{address}"
    return ("[{}]:{}" if ":" in address[0] else "{}:{}").format(*address)
