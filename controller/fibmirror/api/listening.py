"""The sockets that the API and the metrics are served on, and what each demands of a client."""

import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fibmirror.api import address, credentials
from fibmirror.errors import FibmirrorError
from fibmirror.options import Options

_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    metrics_only: bool = False
    token: str | None = None
    tls: ssl.SSLContext | None = None


@contextmanager
def listen(options: Options) -> Iterator[list[Listener]]:
    where = address.parse(options.api)
    token = _token(where, options)
    tls = _tls(where, options)
    with ExitStack() as stack:
        listeners = [Listener(stack.enter_context(_bound(where, "--api")), False, token, tls)]
        # The commands that are given no --api look here, and so does the tenants' unit.
        own = address.namespace_file(".sock")
        if not (isinstance(where, Path) and where.resolve() == own.resolve()):
            listeners.append(Listener(stack.enter_context(_bound(own, "--api"))))
        if alone := address.host_and_port(options.metrics or ""):
            listeners.append(Listener(stack.enter_context(_bound(alone, "--metrics")), True))
        yield listeners


def _token(where: address.Address, options: Options) -> str | None:
    """The socket's file mode guards a Unix socket."""
    if isinstance(where, Path):
        return None
    token = credentials.token(options.token_file)
    if not token or len(token) < _SHORTEST_TOKEN:
        raise FibmirrorError(
            f"the API on TCP needs a token of {_SHORTEST_TOKEN} characters or more; run "
            "`openssl rand -hex 32 > FILE` and give --token-file FILE"
        )
    return token


def _tls(where: address.Address, options: Options) -> ssl.SSLContext | None:
    if isinstance(where, Path):
        if options.api_cert:
            raise FibmirrorError("--api-cert is for TCP; give --api HOST:PORT, or leave it out")
        return None
    if not options.api_cert:
        if not address.is_loopback(where[0]):
            raise FibmirrorError(
                f"the API on {where[0]} needs TLS; give --api-cert and --api-key, or use 127.0.0.1"
            )
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.api_cert, options.api_key, password="")
    except OSError as error:
        raise FibmirrorError(
            f"cannot use {options.api_cert} with {options.api_key} ({error.strerror}); give a "
            "certificate and its own key, in PEM and with no passphrase"
        ) from None
    return context


@contextmanager
def _bound(where: address.Address, flag: str) -> Iterator[socket.socket]:
    try:
        listener = _listen_unix(where) if isinstance(where, Path) else _listen_tcp(*where)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FibmirrorError(
            f"cannot listen at {address.show(where)}: {cause}; choose another {flag}"
        ) from None
    with listener:
        try:
            yield listener
        finally:
            if isinstance(where, Path):
                where.unlink(missing_ok=True)


def _listen_unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) != 0:
                path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen()
    return listener


def _listen_tcp(host: str, port: int) -> socket.socket:
    own = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    family = socket.AF_INET if own.version == 4 else socket.AF_INET6
    return socket.create_server((str(own), port), family=family)
