"""Unpacks a device config, as Stratum and the SDE's server do."""

import struct
from functools import cache
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from double.checks import require

_Field = descriptor_pb2.FieldDescriptorProto


class Unpacked(NamedTuple):
    name: str
    binary: bytes
    context: bytes
    schema: bytes = b""
    profile: str = ""
    pipes: tuple[int, ...] = ()


def for_sde(config: bytes) -> Unpacked:
    """As `_pi_update_device_start` in open-p4studio's bf-drivers/src/pi/pi_imp.c.

    That reads a fourth length, of the P4 pipeline's name, even from beyond the config's end.
    """
    parts = []
    for _ in range(3):
        require(len(config) >= 4, "a short device config")
        end = 4 + struct.unpack_from("<I", config)[0]
        require(4 < end <= len(config), "a bad length in the device config")
        parts.append(config[4:end])
        config = config[end:]
    require(config == bytes(4), "the device config does not end in a fourth length of zero")
    return Unpacked(parts[0].decode(), parts[1], parts[2])


def for_stratum(config: bytes) -> Unpacked:
    try:
        message = _pipeline_config()()
        message.ParseFromString(config)
    except DecodeError:
        require(False, "not a BfPipelineConfig")
    require(len(message.profiles) == 1 and message.schema, "an incomplete BfPipelineConfig")
    (one,) = message.profiles
    return Unpacked(message.name, one.binary, one.context, message.schema, one.name, (*one.pipes,))


@cache
def _pipeline_config() -> Any:
    """The class of a message with the field numbers and types of Stratum's BfPipelineConfig."""
    file = descriptor_pb2.FileDescriptorProto(name="config.proto", syntax="proto3")
    profile, config = (file.message_type.add(name=name) for name in ("Profile", "Config"))
    for message in (profile, config):
        message.field.add(name="name", number=1, type=_Field.TYPE_STRING)
    profile.field.add(name="context", number=2, type=_Field.TYPE_BYTES)
    profile.field.add(name="binary", number=3, type=_Field.TYPE_BYTES)
    profile.field.add(name="pipes", number=4, type=_Field.TYPE_UINT32, label=_Field.LABEL_REPEATED)
    config.field.add(name="schema", number=2, type=_Field.TYPE_BYTES)
    config.field.add(name="profiles", number=3, type_name="Profile", label=_Field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
