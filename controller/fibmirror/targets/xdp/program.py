"""Loads a new XDP program and its maps, or opens the one that an earlier controller attached."""

import errno
import hashlib
import logging
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fibmirror.errors import FibmirrorError
from fibmirror.netlink.framing import U32, Netlink
from fibmirror.pipeline import tables
from fibmirror.targets.xdp import arrays, attach, ledger_format, libbpf
from fibmirror.targets.xdp.native import ffi

log = logging.getLogger(__name__)

_USUAL, _FLAT, _WITH_CONNTRACK = "fibmirror", "fibmirror_flat", "fibmirror_ct"
# Each of these programs has the name of its tracepoint.
LOSS_TRACEPOINTS = "xdp_redirect_err", "xdp_devmap_xmit", "xdp_exception"
TAG_TRACEPOINT = "netif_receive_skb"
_UNREAD_MAPS = "ledger", "grace", "grace_token", "losses"
_LINK_MAPS = "present", "upper_links", "untagged", "port_punts"
_COPY_MAPS = "watch", "samples", "captured", "draft", "machine"
_MAPS = (
    *arrays.ELEMENT_BYTES,
    "control",
    "counts",
    "tallies",
    *_COPY_MAPS,
    *_LINK_MAPS,
    *_UNREAD_MAPS,
)
_CONTROL_BYTES = ffi.sizeof("struct control")
TRACERS = *LOSS_TRACEPOINTS, TAG_TRACEPOINT


class XdpProgram:
    """Owns its descriptors. What is attached stays when they close."""

    def __init__(self, fd: int, maps: dict[str, int], trie_bytes: int) -> None:
        with ExitStack() as undo:
            self.fd, *copies = (os.dup(each) for each in (fd, *maps.values()))
            for each in (self.fd, *copies):
                undo.callback(os.close, each)
            self.maps = dict(zip(maps, copies, strict=True))
            self.arrays = {
                name: undo.enter_context(mmap.mmap(self.maps[name], length))
                for name, length in arrays.lengths(trie_bytes).items()
            }
            self.words = self.arrays["trie"]
            self.is_direct = arrays.are_direct(maps)
            memory = undo.enter_context(mmap.mmap(self.maps["control"], _CONTROL_BYTES))
            self.control: Any = undo.enter_context(ffi.from_buffer("struct control *", memory))
            self._resources = undo.pop_all()
        self.conntrack_failure = ""

    def warnings(self) -> Iterator[str]:
        if self.control.load_error:
            instead = (
                "the one for Linux before 5.18 runs, which has no native mode for jumbo frames and "
                "cannot sample or capture"
                if libbpf.program_identity(self.fd)[1] == _FLAT
                else "the slower one for Linux before 6.0 runs"
            )
            yield (
                f"the kernel refused the XDP program ({os.strerror(self.control.load_error)}), so "
                f"{instead}; on a later kernel, `FIBMIRROR_LIBBPF_LOG=1 fibmirror doctor` shows why"
            )
        if self.conntrack_failure:
            yield (
                f"XDP cannot ask conntrack ({self.conntrack_failure}), so established flows are "
                "punted; it takes Linux 6.0 with BTF for its modules and no lockdown for "
                "confidentiality, CAP_SYS_ADMIN, and a --trie-mib of at most "
                f"{arrays.LARGEST_DIRECT >> 20}"
            )

    def add_conntrack(self, path: Path) -> bool:
        """Makes `fd` the build that asks conntrack, on the same maps. True if that changed it."""
        self.conntrack_failure = ""
        if libbpf.program_identity(self.fd)[1] == _WITH_CONNTRACK:
            return False
        if not self.is_direct:
            self.conntrack_failure = "the portable program runs"
            return False
        try:
            with closing(_loaded(_build(path, "ct"), self.maps, TRACERS)) as loaded:
                for name in _UNREAD_MAPS:
                    libbpf.bind(loaded.program_fd(_WITH_CONNTRACK), self.maps[name])
                os.dup2(loaded.program_fd(_WITH_CONNTRACK), self.fd, inheritable=False)
        except OSError as error:
            self.conntrack_failure = f"{_build(path, 'ct').name}: {error.strerror}"
        return not self.conntrack_failure

    def tracers(self, path: Path) -> libbpf.Object:
        """The tracepoints' programs from the same object file, loaded on these maps."""
        if self.is_direct:
            return _loaded(path, self.maps, [_USUAL])
        return _loaded(_build(path, "portable"), self.maps, [_USUAL, _FLAT])

    def close(self) -> None:
        self._resources.close()

    def grace(self) -> None:
        """Returns once every packet that is in the program now has left it."""
        libbpf.update(self.maps["grace"], U32.pack(0), U32.pack(self.maps["grace_token"]))


def _build(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.name.removesuffix('.bpf.o')}.{kind}.bpf.o")


def _loaded(path: Path, maps: dict[str, int], left_out: Sequence[str]) -> libbpf.Object:
    with ExitStack() as undo:
        loaded = undo.enter_context(closing(arrays.open_on(path, maps)))
        for name in left_out:
            loaded.leave_out(name)
        loaded.load()
        undo.pop_all()
    return loaded


def identity(path: Path, trie_bytes: int) -> bytes:
    """Equal only where the maps mean the same.

    A link keeps its program when it moves to another namespace, whose controller must not write to
    maps that the first one still owns.
    """
    namespace = Path("/proc/thread-self/ns/net").stat().st_ino
    meaning = ledger_format.schema(), tables.TABLES, trie_bytes, namespace
    builds = path, _build(path, "ct"), _build(path, "portable")
    objects = (each.read_bytes() for each in builds if each.exists())
    return hashlib.sha256(b"".join(objects) + repr(meaning).encode()).digest()


def load(path: Path, trie_bytes: int) -> XdpProgram:
    """The best build that the kernel takes."""
    portable = _build(path, "portable")
    choices: list[tuple[Path, str, list[str]]] = []
    if trie_bytes <= arrays.LARGEST_DIRECT:
        choices.append((path, _USUAL, []))
    if portable.exists() or not choices:
        choices += [(portable, _USUAL, [_FLAT]), (portable, _FLAT, [_USUAL])]
    failures: list[OSError] = []
    for build, name, others in choices:
        try:
            with ExitStack() as closer:
                maps = arrays.create(trie_bytes, build == path, closer)
                loaded = closer.enter_context(closing(_loaded(build, maps, [*others, *TRACERS])))
                maps |= {each: loaded.map_fd(each) for each in _MAPS if each not in maps}
                for each in (*_UNREAD_MAPS, *_COPY_MAPS):
                    libbpf.bind(loaded.program_fd(name), maps[each])
                program = XdpProgram(loaded.program_fd(name), maps, trie_bytes)
        except OSError as error:
            failures.append(error)
            continue
        program.control.load_error = (failures[0].errno or 0) if failures else 0
        program.control.identity = list(identity(path, trie_bytes))
        program.control.ledger_whole = True
        program.control.present_id = libbpf.map_id(program.maps["present"])
        return program
    failure = failures[-1]
    remedy = {
        errno.EPERM: "run as root, or with CAP_BPF and CAP_PERFMON",
        errno.ENOMEM: "lower --trie-mib",
    }.get(failure.errno or 0, "set FIBMIRROR_LIBBPF_LOG=1 to see why")
    raise FibmirrorError(f"cannot load {path.name}: {failure.strerror}; {remedy}")


def attached(ports: Sequence[str], path: Path, trie_bytes: int) -> XdpProgram | None:
    """The newest program of ours on these ports, if it is this very one."""
    newest = max(_ids_on(ports), default=0)
    if not newest:
        return None
    with libbpf.opened_program(newest) as (fd, maps):
        if maps.keys() >= set(_MAPS) and maps["control"].value_size == _CONTROL_BYTES:
            control = libbpf.lookup(maps["control"].fd, U32.pack(0), _CONTROL_BYTES)
            if control.startswith(
                identity(path, trie_bytes), ffi.offsetof("struct control", "identity")
            ):
                return XdpProgram(fd, {name: maps[name].fd for name in _MAPS}, trie_bytes)
    log.info("the attached program is of another version or size; filling a new one to replace it")
    return None


def _ids_on(ports: Sequence[str]) -> Iterator[int]:
    with Netlink() as channel:
        for body in attach.with_members(channel, ports):
            if (current := attach.attached(body)) and current.is_ours:
                yield current.program_id
