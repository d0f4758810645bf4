"""A client of the REST API. It imports little, so that each command starts fast."""

import http.client
import json
import socket
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fibmirror.api import address
from fibmirror.errors import FibmirrorError


class NoController(FibmirrorError):
    """Nothing answers at the API's address."""


class Client:
    def __init__(self, api: str | None = None) -> None:
        self.address = address.parse(api)

    def status(self) -> dict[str, Any]:
        return self.call("GET", "status")

    def counters(self) -> dict[str, Any]:
        return self.call("GET", "counters")

    def verify(self) -> dict[str, Any]:
        return self.call("POST", "verify", patience=1800)

    def lookup(
        self, destination: str, source: str | None = None, iif: str | None = None
    ) -> dict[str, Any]:
        return self.call("GET", "lookup", destination=destination, source=source, iif=iif)

    def wait(self, timeout: float) -> None:
        """Returns once the controller is up and has mirrored what the kernel holds now."""
        deadline = time.monotonic() + timeout
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                self.call("POST", "wait", patience=left + 10, timeout=left)
                return
            except NoController:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.05)

    def _connect(self, patience: float) -> socket.socket:
        if not isinstance(self.address, Path):
            return socket.create_connection(self.address, patience)
        stream = socket.socket(socket.AF_UNIX)
        stream.settimeout(patience)
        try:
            stream.connect(str(self.address))
        except OSError:
            stream.close()
            raise
        return stream

    def call(
        self, method: str, path: str, body: object = None, patience: float = 120, **query: object
    ) -> dict[str, Any]:
        where = address.show(self.address)
        given = urlencode({name: value for name, value in query.items() if value is not None})
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = self._connect(patience)
            sent = None if body is None else json.dumps(body)
            connection.request(
                method, f"/v1/{path}?{given}", sent, {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            answer: dict[str, Any] = json.loads(response.read())
        except PermissionError:
            raise FibmirrorError(f"no permission to open {where}; run as root") from None
        except TimeoutError:
            raise FibmirrorError(
                f"the controller at {where} did not answer in {patience:.0f} s; see its log"
            ) from None
        except OSError:
            raise NoController(
                f"no controller answers at {where}; "
                "start `fibmirror run` in this namespace, or give its --api"
            ) from None
        except (ValueError, http.client.HTTPException):
            raise FibmirrorError(
                f"the answer from {where} is not fibmirror's; check --api and the controller's log"
            ) from None
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK:
            raise FibmirrorError(str(answer.get("detail", answer)))
        return answer
