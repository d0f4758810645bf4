"""Reads the events of nf_tables, and groups them by the commit that sent them."""

import errno
import time
from collections import defaultdict
from dataclasses import dataclass, field

from fibmirror.kernel.nftables import Name, NftFamily
from fibmirror.netlink import framing
from fibmirror.netlink.nftables import messages

_BUFFER = 32 << 20
# A datagram holds dozens of events.
_DATAGRAMS_AT_ONCE = 20
_FAMILIES = set(NftFamily)


@dataclass
class Commit:
    """It took place between `began` and `ended`."""

    began: float
    ended: float = 0
    generation: int | None = None
    elements: defaultdict[Name, list[tuple[int, bytes]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    chains: set[Name] = field(default_factory=set)  # whose rules changed
    new_sets: set[Name] = field(default_factory=set)
    reshaped: bool = False  # anything else changed
    lost: bool = False  # events are missing, so that anything may have changed


class RulesetEvents:
    def __init__(self) -> None:
        self._socket: framing.Events | None = None
        try:
            self._socket = framing.Events((messages.GROUP,), framing.NETLINK_NETFILTER, _BUFFER)
        except OSError as error:
            if error.errno != errno.EPROTONOSUPPORT:
                raise
        self._emptied_at = time.monotonic()
        self._unfinished: Commit | None = None

    @property
    def available(self) -> bool:
        return self._socket is not None

    @property
    def unfinished(self) -> bool:
        """Whether a commit has taken effect whose events have not all been read."""
        return self._unfinished is not None

    def filenos(self) -> tuple[int, ...]:
        return (self._socket.fileno(),) if self._socket else ()

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def read(self) -> list[Commit]:
        if self._socket is None:
            return []
        began = time.monotonic()
        data, empty = self._socket.read(_DATAGRAMS_AT_ONCE)
        commits = []
        for kind, _, body in framing.messages(data):
            commit = self._unfinished = self._unfinished or Commit(self._emptied_at)
            if kind == messages.NEW_GENERATION:
                commit.ended, self._unfinished = time.monotonic(), None
                found = framing.attributes(body, messages.HEADER_SIZE)
                commit.generation = messages.number(found, messages.GENERATION_ID)
                commits.append(commit)
            elif not self._socket.overrun:
                _note(commit, kind, body)
        if self._socket.overrun:
            # The kernel drops events in silence until the queue is empty.
            self._socket.overrun = not empty
            lost = Commit(self._emptied_at, time.monotonic(), lost=True)
            commits, self._unfinished = ([lost], None) if empty else ([], lost)
        elif not empty:
            self._unfinished = self._unfinished or Commit(self._emptied_at)
        elif self._unfinished == Commit(self._emptied_at):
            self._unfinished = None
        if empty:
            self._emptied_at = began
        return commits


def subject(body: bytes) -> Name | None:
    """The set that an event about a set or its elements names, or the chain of a rule's event."""
    if body[0] not in _FAMILIES:
        return None
    found = framing.attribute_list(body, messages.HEADER_SIZE)
    (_, table), (_, name) = next(found), next(found)
    return Name(NftFamily(body[0]), messages.name(table), messages.name(name))


def _note(commit: Commit, kind: int, body: bytes) -> None:
    if kind in messages.ELEMENT_EVENTS and (name := subject(body)):
        commit.elements[name].append((kind, body))
    elif kind in (messages.NEW_RULE, messages.DEL_RULE) and (name := subject(body)):
        commit.chains.add(name)
        # In any chain at all, such a rule has Linux reassemble the fragments of transit packets.
        commit.reshaped |= bool(messages.TRACKING.search(body))
    else:
        commit.reshaped = True
        if kind == messages.NEW_SET and (name := subject(body)):
            commit.new_sets.add(name)
