"""Keeps the work on a large heap, collecting it and freeing it, from holding up the event loop.

The tables are millions of long-lived objects without cycles. A collection would only scan them, and
no thread runs meanwhile. So once `manage` has been called, what has lasted is *frozen*, which hides
it from later collections. A frozen object is still freed when nothing refers to it, but a frozen
cycle never is. So nothing is frozen unless the heap has grown.
"""

import ctypes
import gc
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

Pieces = list[Any] | deque[Any]

_THRESHOLDS = 1000, 1, 0
_OLDEST = 2
# A list that glibc has mapped by itself grows without being copied. Unless it is told a size, it
# stops mapping those that are smaller than the largest block that has been freed.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MAPPED_FROM = -1, -3, 1 << 20
_SLOW_COLLECTION_SECONDS = 0.001
# A collection is due after so many new containers, however much each holds. So those that grow
# large count their items here.
_ITEMS_BETWEEN_COLLECTIONS = 60_000
# Python counts the containers that are made, less those that are freed. So while one large table
# replaces another, no collection ever seems due, and the next would have the whole of it to scan.
_WORK_BETWEEN_COLLECTIONS, _CHECK_SECONDS = 0.05, 0.05


class _ManagedHeap:
    def __init__(self) -> None:
        self.unwanted: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.new_items = 0
        self._began = 0.0
        self._collected_at = 0.0  # in the process's CPU time

    def on_collection(self, phase: str, facts: dict[str, int]) -> None:
        if facts["generation"] != _OLDEST:
            return
        if phase == "start":
            self._began, self._collected_at = time.thread_time(), time.process_time()
        elif time.thread_time() - self._began > _SLOW_COLLECTION_SECONDS:
            gc.freeze()

    def free_unwanted(self) -> None:
        while True:
            self.unwanted.get()()

    def collect_after_work(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            if time.process_time() - self._collected_at > _WORK_BETWEEN_COLLECTIONS:
                gc.collect()


_managed: _ManagedHeap | None = None


def manage() -> None:
    """For the controller's process, once."""
    global _managed
    _managed = _ManagedHeap()
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_FROM)
    gc.freeze()
    # Python puts off a full collection until the heap has grown by a quarter since the last.
    gc.collect()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(_managed.on_collection)
    threading.Thread(target=_managed.free_unwanted, name="heap", daemon=True).start()
    threading.Thread(target=_managed.collect_after_work, name="collector", daemon=True).start()


def note_growth(items: int) -> None:
    """Says that long-lived containers have gained so many items."""
    if _managed:
        _managed.new_items += items
        if _managed.new_items > _ITEMS_BETWEEN_COLLECTIONS:
            _managed.new_items = 0
            gc.collect()


def call_later(free: Callable[[], None]) -> None:
    """Has a thread free something in pieces. It may be called from `__del__`."""
    if _managed:
        _managed.unwanted.put(free)


def free_later(pieces: Pieces) -> None:
    def free() -> None:
        while pieces:
            pieces.pop()

    call_later(free)


def empty(*mappings: dict[Any, Any]) -> None:
    """For a thread. Freeing many objects with their dictionary is one long call."""
    for each in mappings:
        while each:
            each.popitem()


def trim() -> None:
    """Only glibc keeps what a dump has freed, and only it has this call."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
