"""Runs the PTF suite on each target. PTF_CASES picks modules or cases, such as `multipath`."""

import ast
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from fibmirror.pipeline.reasons import Reason
from rig import bmv2

HERE = Path(__file__).parent
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")


def cases_in_the_source():
    """Counted without ptf, which passes in silence over a class or a file that it cannot use."""
    modules = (ast.parse(path.read_text()) for path in HERE.glob("cases/*.py"))
    nodes = (node for module in modules for node in module.body)
    return sum(isinstance(node, ast.ClassDef) and bool(node.bases) for node in nodes)


@pytest.mark.parametrize(
    "target", ["xdp-native", "xdp-generic", pytest.param("bmv2", marks=NEEDS_BMV2)]
)
def test_every_case_passes(target, tmp_path):
    chosen, log = os.environ.get("PTF_CASES", "").split(), tmp_path / "ptf.log"
    command = [
        Path(sys.executable).with_name("ptf"),
        f"--pypath={HERE}",
        f"--test-dir={HERE / 'cases'}",
        f"--platform-dir={HERE / 'platforms'}",
        "--platform=sealed",
        f"--platform-args={target}",
        f"--log-file={log}",
        "--debug=info",
        *chosen,
    ]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout)
    assert run.returncode == 0, f"ptf failed; its log and capture are in {tmp_path}"
    if not chosen:
        assert re.search(rf"^Ran {cases_in_the_source()} tests in .*\n\nOK", run.stdout, re.M)
        if "skipped" in run.stdout:
            warnings.warn("captured packets were not tried: set FIBMIRROR_DATA", stacklevel=1)
        counted = set(re.findall(r"counted (\w+)$", log.read_text(), re.M))
        # Only the absence of a controller makes a packet stale.
        assert counted == {reason.label for reason in Reason} - {"stale"}
