"""Opens the sockets for the API and the metrics, and says what each demands of a client."""

import errno
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fibmirror.api import credentials
from fibmirror.config import address
from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError, as_bad_settings

_SHORTEST_TOKEN = 16
_BACKLOG = 2048


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    metrics_only: bool = False
    token: str | None = None
    tls: ssl.SSLContext | None = None
    path: Path | None = None  # of a Unix socket


@contextmanager
def listen(options: Options) -> Iterator[list[Listener]]:
    where = address.parse(options.api)
    alone = address.host_and_port(options.metrics or "")
    with as_bad_settings():
        _check_host(where, "--api")
        _check_host(alone, "--metrics")
        token, tls = _token(where, options), _tls(where, options)
        if alone == where:
            raise FibmirrorError("--api and --metrics are one address; give each its own port")
    with ExitStack() as stack:
        path = where if isinstance(where, Path) else None
        listeners = [Listener(stack.enter_context(_bound(where, "--api")), False, token, tls, path)]
        # The commands that are given no --api look here, and so does the tenants' unit.
        own = address.namespace_file(".sock")
        if not (path and path.resolve() == own.resolve()):
            listeners.append(Listener(stack.enter_context(_bound(own, "--api")), path=own))
        if alone:
            listeners.append(Listener(stack.enter_context(_bound(alone, "--metrics")), True))
        yield listeners


@contextmanager
def listen_for_fpm(options: Options) -> Iterator[socket.socket | None]:
    if options.fpm is None:
        yield None
        return
    with _bound(address.for_fpm(options.fpm), "--fpm") as listener:
        yield listener


def again(path: Path) -> socket.socket | None:
    """A new socket, if the file of the one that listened at this path has been removed."""
    try:
        return None if path.exists() else _listen_unix(path)
    except OSError as error:
        raise FibmirrorError(
            f"{path} was removed and cannot be made again: {error.strerror}; restart the controller"
        ) from None


def _check_host(where: address.Address | None, flag: str) -> None:
    if isinstance(where, tuple):
        try:
            _own_address(where[0])
        except ValueError:
            raise FibmirrorError(
                f"{flag} {address.show(where)} needs an address, not a name; "
                f"write 127.0.0.1:{where[1]}"
            ) from None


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
    except OSError as error:
        # A port may come free, and an address or a folder may yet appear, so this is tried again.
        raise FibmirrorError(
            f"cannot listen at {address.show(where)}: {error.strerror or error}; "
            f"choose another {flag}"
        ) from None
    with listener:
        try:
            yield listener
        finally:
            if isinstance(where, Path):
                where.unlink(missing_ok=True)


def _listen_unix(path: Path) -> socket.socket:
    if path.parent == address.RUN_DIRECTORY:
        path.parent.mkdir(mode=0o700, exist_ok=True)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
    with ExitStack() as unless_it_listens:
        listener = unless_it_listens.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(_BACKLOG)
        unless_it_listens.pop_all()
    return listener


def _listen_tcp(host: str, port: int) -> socket.socket:
    own = _own_address(host)
    family = socket.AF_INET if own.version == 4 else socket.AF_INET6
    return socket.create_server((str(own), port), family=family, backlog=_BACKLOG)


def _own_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
