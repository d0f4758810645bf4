"""Plays the written cases of nic_cases.txt, in a guest on emulated NICs.

`python -m differential.nic_cases MODEL FILE` is the guest's part, which writes its results to FILE.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from differential import casebook, nic_soak, script
from differential.pair import Subject
from guest import machine

_MOST_SECONDS = 3600


def load(model: str, mode: str) -> dict[str, script.Script]:
    texts = casebook.split(Path(__file__).with_suffix(".txt").read_text())
    cases = {name: script.parse(text) for name, text in texts}
    return {
        name: replace(case, setup=nic_soak.setup(model, mode, case.setup.mtu))
        for name, case in cases.items()
    }


def run(kernel: str, model: str) -> dict[str, dict[str, str]]:
    """By mode and name, casebook.PASSED or what went wrong."""
    nics = nic_soak.setup(model, nic_soak.MODES[0]).nics * 2
    with tempfile.TemporaryDirectory(prefix="cases-") as folder:
        results = Path(folder, "results")
        command = [sys.executable, "-m", __name__, model, str(results)]
        machine.run(command, shared=[Path(folder)], timeout=_MOST_SECONDS, kernel=kernel, nics=nics)
        return dict(json.loads(results.read_text()))


def _run_here(model: str, path: str) -> None:
    results: dict[str, dict[str, str]] = {mode: {} for mode in nic_soak.MODES}
    for mode in nic_soak.MODES:
        for name, result in casebook.play(Subject("xdp"), load(model, mode)):
            print(f"{mode}, {name}: {result}", flush=True)
            results[mode][name] = result
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
