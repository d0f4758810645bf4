"""Opens the proxy's address: a Unix socket for its owner alone, or TCP with mutual TLS."""

import errno
import json
import os
import socket
import ssl
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

import grpc

from fibmirror.config import address
from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError

_OWNER_ONLY = 0o177


@dataclass(frozen=True)
class ProxyAddress:
    text: str  # as gRPC takes it
    ca: str = ""
    cert: str = ""
    key: str = ""

    @staticmethod
    def of(options: Options) -> "ProxyAddress | None":
        if not options.p4runtime_listen:
            return None
        where = address.for_p4runtime(options.p4runtime_listen)
        if isinstance(where, Path):
            return ProxyAddress(address.show(where))
        files = options.p4runtime_ca, options.p4runtime_cert, options.p4runtime_key
        found = ProxyAddress(address.show(where), *(str(each.absolute()) for each in files if each))
        found._check_tls()
        return found

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def path(self) -> Path | None:
        return None if self.ca else Path(self.text.removeprefix("unix:"))

    def tls_files(self) -> list[bytes]:
        try:
            return [Path(each).read_bytes() for each in (self.ca, self.cert, self.key) if each]
        except OSError as error:
            raise FibmirrorError(f"cannot read {error.filename}: {error.strerror}") from None

    def _check_tls(self) -> None:
        """gRPC would take a bad file, and then only fail to listen."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_verify_locations(self.ca)
        except OSError:
            raise FibmirrorError(f"--p4runtime-ca {self.ca} holds no PEM certificate") from None
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            raise FibmirrorError(
                f"--p4runtime-cert {self.cert} and --p4runtime-key {self.key} are not a "
                "certificate and its key; give both in PEM, the key without a passphrase"
            ) from None

    def bind(self, server: grpc.aio.Server) -> None:
        """Changes the process's umask, since gRPC makes the socket's file itself."""
        try:
            if path := self.path:
                os.umask(_OWNER_ONLY)
                _check_path(path)
                server.add_insecure_port(f"unix:{quote(bytes(path))}")
            else:
                ca, cert, key = self.tls_files()
                tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
                server.add_secure_port(self.text, tls)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", "it is in use, or is not an address of this host")
            raise FibmirrorError(
                f"cannot listen at {self.text}: {cause}; choose another --p4runtime-listen"
            ) from None


def _check_path(path: Path) -> None:
    """gRPC would remove the socket of a running server, and does not say why it cannot bind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(str(path))
    path.unlink()
