"""Builds the command that runs ptf in a sealed namespace."""

import sys
from pathlib import Path

HOME = Path(__file__).parents[1]


def ptf(test_dir: Path, target: str, log: Path, **parameters: str) -> list[str]:
    # ptf reads the parameters as Python source, so each is written as a literal.
    literals = ";".join(f"{name}={value!a}" for name, value in parameters.items())
    return [
        str(Path(sys.executable).with_name("ptf")),
        f"--pypath={HOME}",
        f"--test-dir={test_dir}",
        f"--platform-dir={HOME / 'platforms'}",
        "--platform=sealed",
        f"--platform-args={target}",
        f"--log-file={log}",
        "--debug=info",
        *([f"--test-params={literals}"] if literals else []),
    ]
