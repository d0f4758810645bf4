"""How many packets may be under way, so that none of BMv2's queues overflows.

BMv2 drops silently beyond about 32 frames on a port's way in, and 64 on its way out. Each way out
has a thread, which can stall for seconds during a large read while the others go on.
"""

from collections.abc import Iterable

IN_FLIGHT = 24
BEHIND_ONE_EXIT = 60


class Window:
    def __init__(self, busy_exits: Iterable[str]) -> None:
        """A busy exit is one that stays up and takes a good share of the packets."""
        self._through = 0  # how many packets have come out, or been overtaken
        self._through_exit = dict.fromkeys(busy_exits, 0)

    def came_out(self, number: int, link: str) -> None:
        self._through = max(self._through, number + 1)
        if link in self._through_exit:
            self._through_exit[link] = max(self._through_exit[link], number + 1)

    def write_off(self, count: int) -> None:
        """Waits no longer for the first `count` packets."""
        self._through = max(self._through, count)
        for link in self._through_exit:
            self.came_out(count - 1, link)

    def has_room(self, sent: int) -> bool:
        slowest = min(self._through_exit.values(), default=sent)
        return sent - self._through < IN_FLIGHT and sent - slowest < BEHIND_ONE_EXIT
