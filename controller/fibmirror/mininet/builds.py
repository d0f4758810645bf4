"""Compiles a router's P4 folder once, into a cache that only this user can write."""

import fcntl
import os
import pwd
import stat
import sys
from pathlib import Path

from fibmirror.compiler import bmv2, sources
from fibmirror.errors import FibmirrorError
from fibmirror.process import terminal
from fibmirror.targets.p4runtime import program

_built: dict[str, Path] = {}


def pipeline(own: Path | None) -> Path:
    """The folder for `--pipeline`. Each program has its own, so an edit spares running routers."""
    if own is None:
        return program.BMV2
    with sources.overlaid(own) as tree:
        digest = sources.digest("bmv2", tree)
        if digest not in _built:
            out = _cache() / digest[:16]
            with out.with_name("lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not out.exists():
                    print(terminal.escape(f"Compiling {own}"), file=sys.stderr)
                _built[digest] = bmv2.build_if_stale(tree, digest, out) or program.BMV2
    return _built[digest]


def _cache() -> Path:
    """sudo may keep the variables of another user, who must not choose what root loads."""
    user, base = os.geteuid(), Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not (base.is_absolute() and base.is_dir() and base.stat().st_uid == user):
        base = Path(pwd.getpwuid(user).pw_dir, ".cache")
    cache = base / "fibmirror"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = cache.lstat()
    if found.st_uid != user or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise FibmirrorError(f"another user can write to the cache {cache}; delete it")
    return cache
