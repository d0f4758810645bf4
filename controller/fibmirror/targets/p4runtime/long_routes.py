"""Divides main's IPv6 routes between the two tables of a pipeline that keeps long ones apart."""

from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline.declaration import Changes, Entries, Key
from fibmirror.pipeline.long_routes import LONG_ROUTES, LONGEST_SHORT_ROUTE, SHORT_ROUTES


def _is_long(key: Key) -> bool:
    return cast(Prefix, key)[-1] > LONGEST_SHORT_ROUTE


def divide(changes: Changes, installed: Entries) -> tuple[Changes, Entries]:
    """The changes by the table that gets them, and which of their keys each table has."""
    divided = dict(changes)
    present = {section: installed.get(section, {}) for section in changes}
    for section, entries in changes.items():
        if section[0] is SHORT_ROUTES and (long := [key for key in entries if _is_long(key)]):
            divided[section] = short = dict(entries)
            apart, old = (LONG_ROUTES, section[1]), present[section]
            divided[apart] = {**changes.get(apart, {}), **{key: short.pop(key) for key in long}}
            present[apart] = {**present.get(apart, {}), **{k: old[k] for k in long if k in old}}
    return divided, present


def join(present: Entries) -> None:
    """A short prefix that someone put among the long ones stays there, and so is not wanted."""
    for section in [section for section in present if section[0] is LONG_ROUTES]:
        entries = present[section]
        for key in [key for key in entries if _is_long(key)]:
            present.setdefault((SHORT_ROUTES, section[1]), {})[key] = entries.pop(key)
        if not entries:
            del present[section]
