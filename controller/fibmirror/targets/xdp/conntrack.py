"""Links the XDP program to the kernel's conntrack while the firewall needs it.

The link ends with the controller. The flows that depend on their state are then punted.
"""

import asyncio
from contextlib import ExitStack, closing

from fibmirror.targets.xdp import libbpf, native

_FUNCTION = "ask_conntrack"


class ConntrackLink:
    def __init__(self, program_fd: int) -> None:
        self._program_fd = program_fd
        self._loaded: libbpf.Object | None = None
        self._failure = ""

    async def want(self, wanted: bool) -> None:
        if not wanted:
            self.close()
        elif self._loaded is None:
            try:
                self._loaded, self._failure = await asyncio.to_thread(self._load), ""
            except OSError as error:
                self._failure = error.strerror or str(error)

    def _load(self) -> libbpf.Object:
        with ExitStack() as undo:
            loaded = undo.enter_context(closing(libbpf.Object(native.CONNTRACK_OBJECT)))
            loaded.load_in_place_of(self._program_fd, _FUNCTION)
            undo.pop_all()
        return loaded

    def warnings(self) -> list[str]:
        finding = f"XDP cannot ask conntrack ({self._failure}), so established flows are punted"
        remedy = "it takes Linux 6.0 with BTF for its modules, and CAP_SYS_ADMIN"
        return [f"{finding}; {remedy}"] if self._failure else []

    def close(self) -> None:
        if self._loaded:
            self._loaded.close()
        self._loaded, self._failure = None, ""
