"""Limits the API to a share of the processor, since it runs in the mirror's process."""

import time

# After this long without work, the next work of that share's worth goes ahead at once.
_BURST_SECONDS = 0.2
ROOT_SHARE, NETWORK_SHARE = 0.75, 0.25


class Budget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._free_at = 0.0

    def spend(self, seconds: float) -> None:
        began = time.monotonic() - seconds
        self._free_at = max(self._free_at, began - _BURST_SECONDS) + seconds / self._share

    @property
    def rest(self) -> float:
        """The seconds to wait before any more work."""
        return max(self._free_at - time.monotonic(), 0)
