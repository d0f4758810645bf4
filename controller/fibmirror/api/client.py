"""Calls the REST API. It imports little, so that each command starts fast."""

import http.client
import json
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fibmirror.api import credentials
from fibmirror.config import address
from fibmirror.errors import FibmirrorError


class NoController(FibmirrorError):
    """Nothing answers at the API's address."""


class Client:
    """On TCP it uses TLS, except on loopback with neither `https://` nor FIBMIRROR_CA."""

    def __init__(self, api: str | None = None, token_file: Path | None = None) -> None:
        self.address = address.parse(api)
        self._headers = {"Content-Type": "application/json"}
        self._tls: ssl.SSLContext | None = None
        if isinstance(self.address, Path):
            return
        if token := credentials.token(token_file):
            self._headers["Authorization"] = f"Bearer {token}"
        authority = os.environ.get("FIBMIRROR_CA") or None
        asked = (api or os.environ.get("FIBMIRROR_API", "")).startswith("https://")
        if authority or asked or not address.is_loopback(self.address[0]):
            try:
                self._tls = ssl.create_default_context(cafile=authority)
            except OSError as error:
                raise FibmirrorError(f"cannot use the CA {authority}: {error.strerror}") from None

    def status(self) -> dict[str, Any]:
        return self.call("GET", "status")

    def counters(self) -> dict[str, Any]:
        return self.call("GET", "counters")

    def verify(self) -> dict[str, Any]:
        return self.call("POST", "verify", socket_timeout=1800)

    def lookup(
        self, destination: str, source: str | None = None, iif: str | None = None, **more: Any
    ) -> dict[str, Any]:
        return self.call("GET", "lookup", destination=destination, source=source, iif=iif, **more)

    def every(self, objects: str, **filters: Any) -> Iterator[dict[str, Any]]:
        """The items of all the pages of a list."""
        while True:
            page = self.call("GET", objects, **filters)
            yield from page["items"]
            if not page["next"]:
                return
            filters["after"] = page["next"]

    def wait(self, timeout: float, while_absent: Callable[[], None] = lambda: None) -> None:
        """Returns once the controller is up and has mirrored what the kernel holds now.

        `while_absent` is called whenever no controller answers, and may raise to end the wait.
        """
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                self.call("POST", "wait", socket_timeout=left + 10, timeout=left)
                return
            except NoController:
                while_absent()
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.05)

    def _connect(self, socket_timeout: float) -> socket.socket:
        if not isinstance(self.address, Path):
            plain = socket.create_connection(self.address, socket_timeout)
            host = self.address[0]
            return self._tls.wrap_socket(plain, server_hostname=host) if self._tls else plain
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(socket_timeout)
        try:
            stream.connect(str(self.address))
        except OSError:
            stream.close()
            raise
        return stream

    def request(
        self, method: str, target: str, body: str | None = None, socket_timeout: float = 120
    ) -> tuple[int, bytes]:
        where = address.show(self.address)
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = self._connect(socket_timeout)
            # A body that is too large is refused before it has been read.
            with suppress(BrokenPipeError):
                connection.request(method, target, body, self._headers)
            response = connection.getresponse()
            return response.status, response.read()
        except PermissionError:
            raise FibmirrorError(f"no permission to open {where}; run as root") from None
        except TimeoutError:
            raise FibmirrorError(
                f"the controller at {where} did not answer in {socket_timeout:.0f} s; see its log"
            ) from None
        except ssl.SSLError as error:
            cause = getattr(error, "verify_message", None) or error.reason
            raise FibmirrorError(
                f"TLS with {where} failed ({cause}); name the CA of its --api-cert in FIBMIRROR_CA"
            ) from None
        except (OSError, UnicodeError):
            tls = "" if self._tls or isinstance(self.address, Path) else " (https:// for TLS)"
            raise NoController(
                f"no controller answers at {where}; "
                f"start `fibmirror run` in this namespace, or give its --api{tls}"
            ) from None
        except http.client.HTTPException:
            return 0, b""
        finally:
            connection.close()

    def call(
        self, method: str, path: str, body: object = None, socket_timeout: float = 120, **query: Any
    ) -> dict[str, Any]:
        given = {name: value for name, value in query.items() if value is not None}
        target = f"/v1/{path}?{urlencode(given, doseq=True, errors='replace')}"
        code, data = self.request(
            method, target, None if body is None else json.dumps(body), socket_timeout
        )
        try:
            answer = dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            if code == http.HTTPStatus.SERVICE_UNAVAILABLE:
                raise FibmirrorError("the controller has too many calls open; try again") from None
            raise FibmirrorError(
                f"the answer from {address.show(self.address)} is not fibmirror's; "
                "check --api and the controller's log"
            ) from None
        if code >= http.HTTPStatus.MULTIPLE_CHOICES:
            raise FibmirrorError(str(answer.get("detail", answer)))
        return answer
