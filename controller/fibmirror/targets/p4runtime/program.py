"""Loads a compiled pipeline: the one in the package, or a folder that p4c wrote."""

import hashlib
import json
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from finsy.proto import p4i
from google.protobuf import text_format

from fibmirror.config import documents
from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime import endpoint

BMV2 = Path(__file__).parent / "bmv2"
P4INFO, DEVICE_CONFIG, SOURCE_HASH = "p4info.txtpb", "fibmirror.json", "source.sha256"

_NAME = b"fibmirror"
_PIPES = range(4)


@dataclass(frozen=True)
class P4Program:
    p4info: p4i.P4Info
    device_config: bytes
    chip: str = endpoint.BMV2  # or the name of the binary, tofino or tofino2

    @cached_property
    def cookie(self) -> int:
        """Two programs with one cookie read each other's entries alike."""
        digest = hashlib.sha256(self.p4info.SerializeToString(deterministic=True))
        digest.update(self.device_config)
        return int.from_bytes(digest.digest()[:8], "big")

    @staticmethod
    def load(directory: Path = BMV2, server: str = endpoint.BMV2) -> "P4Program":
        flag = f"--p4runtime-files {directory / P4INFO}"
        path = _one(directory, "P4Info", flag, P4INFO, "*.txtpb", "*p4info*.txt")
        try:
            p4info = text_format.Parse(documents.read_text(path), p4i.P4Info())
        except text_format.ParseError as error:
            raise FibmirrorError(f"{path} is not a P4Info in text form: {error}"[:300]) from None
        if server == endpoint.BMV2:
            return P4Program(p4info, _for_bmv2(directory))
        binary = _one(directory, "Tofino binary", "`make tofino`", "*/tofino*.bin")
        return P4Program(p4info, _for_tofino(directory, binary, server), binary.stem)


def remove_binaries(directory: Path) -> None:
    """Those of an earlier build, perhaps for another target, would not match a new P4Info."""
    for path in (directory / DEVICE_CONFIG, *directory.glob("pipe/tofino*.bin")):
        path.unlink(missing_ok=True)


def _one(directory: Path, what: str, flag: str, *patterns: str) -> Path:
    """The file that the first pattern to match anything matches."""
    for pattern in patterns:
        found = sorted(path for path in directory.glob(pattern) if path.is_file())
        if len(found) > 1:
            names = " and ".join(str(path.relative_to(directory)) for path in found[:2])
            raise FibmirrorError(f"{directory} has more than one {what}, {names}; keep one")
        if found:
            return found[0]
    raise FibmirrorError(f"{directory} has no {what}; compile with {flag}")


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FibmirrorError(f"cannot read {path}: {error.strerror}") from None


def _for_bmv2(directory: Path) -> bytes:
    flag = f"--target bmv2 -o {directory}"
    path = _one(directory, "BMv2 JSON file", flag, DEVICE_CONFIG, "*.json")
    contents = _contents(path)
    try:
        whole = "pipelines" in json.loads(contents)
    except (ValueError, TypeError):
        whole = False
    if not whole:
        raise FibmirrorError(f"{path} is not a program for BMv2; compile with {flag}")
    return contents


def _for_tofino(directory: Path, path: Path, server: str) -> bytes:
    binary, context = _contents(path), _contents(path.with_name("context.json"))
    if server == endpoint.SDE:
        # The driver always reads a fourth length. Zero says that no BF Runtime schema follows.
        parts = _NAME, binary, context, b""
        return b"".join(struct.pack("<I", len(part)) + part for part in parts)
    flag = f"--bf-rt-schema {directory / 'bfrt.json'}"
    schema = _contents(_one(directory, "BF Runtime schema", flag, "bfrt.json", "bf-rt.json"))
    # Stratum's BfPipelineConfig. A profile's name is that of the P4 Pipeline, and so of its folder.
    profile = _message(path.parent.name.encode(), context, binary, bytes(_PIPES))
    return _message(_NAME, schema, profile)


def _message(*fields: bytes) -> bytes:
    """A protobuf message whose fields 1, 2, ... are all of the kind that has a length."""
    parts: list[bytes] = []
    for number, field in enumerate(fields, 1):
        head, length = [number << 3 | 2], len(field)
        while length > 0x7F:
            head.append(length & 0x7F | 0x80)
            length >>= 7
        parts += bytes((*head, length)), field
    return b"".join(parts)
