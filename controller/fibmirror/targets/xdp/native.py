"""Locates the BPF object, and loads the trie builder and the C declarations of both."""

from pathlib import Path
from typing import Any

import cffi

from fibmirror.errors import FibmirrorError
from fibmirror.targets.xdp import packing

_HERE = Path(__file__).parent
OBJECT = _HERE / "fibmirror.bpf.o"

ffi: Any = cffi.FFI()
ffi.cdef("".join(f"typedef uint{bits}_t __u{bits};" for bits in (8, 16, 32, 64)))
try:
    ffi.cdef((_HERE / "declarations.h").read_text())
    # Holds the constants of layout.h as well as the builder's functions.
    lib: Any = ffi.dlopen(str(_HERE / "libtrie.so"))
except OSError:
    raise FibmirrorError("the XDP target has not been built; run `make setup`") from None
if getattr(lib, "FINGERPRINT", None) != packing.fingerprint():
    raise FibmirrorError(
        "the XDP target was built for other tables; run `make xdp`, "
        "after `python -m p4build definitions` if you have changed one"
    )
