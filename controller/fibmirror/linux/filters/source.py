"""What the kinds of filter have in common: a scan, and for some a netlink socket with events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, closing

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.netlink import Events, Netlink, messages

EVERY_LINK = 0
Findings = dict[tuple[int, Family], str]

_DATAGRAMS_AT_ONCE = 2000


class Source(ABC):
    subject: str  # what it looks for, in the plural
    events: Events | None = None

    @abstractmethod
    def scan(self, links: Mapping[int, Link]) -> Findings:
        """Raises OSError if the answer cannot be had."""

    def drain(self) -> bool:
        """Reads the events. True if the next scan may differ because of them."""
        return False

    def close(self) -> None:
        if self.events:
            self.events.close()


class Announced(Source):
    """A source whose changes come with events, so that a scan without any can use its cache."""

    events: Events

    def __init__(self, protocol: int, groups: tuple[int, ...]) -> None:
        with ExitStack() as stack:
            self.events = stack.enter_context(closing(Events(groups, protocol)))
            self.channel = Netlink(protocol)
            stack.pop_all()
        self.stale = True  # everything must be read again

    @abstractmethod
    def notice(self, kind: int, body: bytes) -> bool:
        """Takes note of one event, and says whether it matters."""

    def drain(self) -> bool:
        data, empty = self.events.read(_DATAGRAMS_AT_ONCE)
        if self.events.overrun or not empty:
            # After an overrun the kernel drops events in silence until the queue is empty.
            self.events.overrun = not empty
            self.stale = True
        notices = [self.stale or self.notice(kind, body) for kind, _, body in messages(data)]
        return self.stale or any(notices)

    def close(self) -> None:
        super().close()
        self.channel.close()
