"""Writes what a user would have on disk: a compiled pipeline's folder, and certificates."""

import shutil
import subprocess
from pathlib import Path

import grpc

BINARY, CONTEXT, SCHEMA = bytes(range(256)) * 100, b'{"the": "context"}', b'{"the": "schema"}'


def pipeline(folder: Path, p4info: Path, chip: str = "tofino") -> Path:
    """The P4Info is real. The rest stands for files that only a chip's driver would open."""
    (folder / "pipe").mkdir(parents=True)
    shutil.copy(p4info, folder / "p4info.txtpb")
    (folder / "bfrt.json").write_bytes(SCHEMA)
    (folder / "pipe/context.json").write_bytes(CONTEXT)
    (folder / f"pipe/{chip}.bin").write_bytes(BINARY)
    return folder


def certificates(folder: Path) -> grpc.ServerCredentials:
    """Writes NAME.crt and NAME.key for ca, switch, controller, and a self-signed stranger."""
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    flags = {
        "ca": "",
        "switch": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "controller": signed,
        "stranger": "",
    }
    for name, more in flags.items():
        command = (
            "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    key, chain, ca = ((folder / n).read_bytes() for n in ("switch.key", "switch.crt", "ca.crt"))
    return grpc.ssl_server_credentials([(key, chain)], ca, require_client_auth=True)
