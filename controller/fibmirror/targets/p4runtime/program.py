"""The compiled pipeline that ships in the package."""

from dataclasses import dataclass
from pathlib import Path

from finsy.proto import p4i
from google.protobuf import text_format

BMV2 = Path(__file__).parent / "bmv2"
P4INFO, DEVICE_CONFIG, SOURCE_HASH = "p4info.txtpb", "fibmirror.json", "source.sha256"


@dataclass(frozen=True)
class Program:
    p4info: p4i.P4Info
    device_config: bytes
    cookie: int

    @staticmethod
    def load(directory: Path = BMV2) -> "Program":
        return Program(
            p4info=text_format.Parse((directory / P4INFO).read_text(), p4i.P4Info()),
            device_config=(directory / DEVICE_CONFIG).read_bytes(),
            cookie=int((directory / SOURCE_HASH).read_text()[:16], 16),
        )
