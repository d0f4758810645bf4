"""Runs the labs as a user runs them.

Mininet is only ever imported in a child process: under pytest, this folder's parent hides it.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

LABS = [sys.executable, "-m", "labs"]
# Those of the settings raised by Mininet's own set-up that a container can read too.
MACHINE_SETTINGS = ["kernel/pty/max", "net/ipv4/tcp_rmem", "net/ipv4/tcp_wmem"]


class Prompt:
    """Types a line into a program, and returns what it prints before it prompts again."""

    def __init__(self, process, prompt):
        self.process = process
        self._prompt = prompt
        self.greeting = self._read()

    def __call__(self, command):
        self.process.stdin.write(f"{command}\n".encode())
        return self._read()

    def end(self):
        """Ends its input, and returns its exit status."""
        self.process.communicate()
        return self.process.returncode

    def _read(self):
        output = b""
        while not output.endswith(self._prompt):
            more = self.process.stdout.read(65536)
            assert more, f"it ended:\n{output.decode()}"
            output += more
        return output.removesuffix(self._prompt).decode()


class Labs:
    def __init__(self, folder):
        self.registry = folder / "labs"
        self.output = folder / "output"

    def __call__(self, *words):
        return subprocess.run([*LABS, *words], input="", capture_output=True, text=True)

    def patched(self, patch, *words):
        """Runs a command after some Python that changes the labs."""
        script = f"from labs import __main__\n{patch}\nraise SystemExit(__main__.main())"
        command = [sys.executable, "-c", script, *words]
        return subprocess.run(command, input="", capture_output=True, text=True)

    def demo(self, *words):
        """What a demo printed, which must have held."""
        done = self("demo", *words)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def talk(self, *command, prompt=b"mininet> "):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, bufsize=0, **pipes) as process:
            try:
                yield Prompt(process, prompt)
            finally:
                process.terminate()

    def session(self, *words, prompt):
        return self.talk(*LABS, *words, prompt=prompt)

    def opened(self, *words):
        return self.talk(*LABS, "open", *words)

    def processes(self):
        mark = f"FIBMIRROR_LABS={self.registry}\0".encode()
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            try:
                if mark in environment.read_bytes():
                    found.append(int(environment.parent.name))
            except OSError:
                continue
        return [pid for pid in found if pid != os.getpid()]


def machine_state():
    settings = [Path("/proc/sys", name).read_text() for name in MACHINE_SETTINGS]
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if "private" in line]
    return settings, mounts, subprocess.check_output(["ip", "-brief", "link"])


@pytest.fixture
def labs(tmp_path, monkeypatch):
    """Keeps a test away from any lab that the user has open, and checks that it leaves no trace.

    The check reads the whole machine, so the tests that open a lab are all in the group `labs`.
    """
    private = Labs(tmp_path)
    monkeypatch.setenv("FIBMIRROR_LABS", str(private.registry))
    monkeypatch.setenv("FIBMIRROR_LAB_OUTPUT", str(private.output))
    monkeypatch.setenv("HOME", str(tmp_path))
    before = machine_state()
    yield private
    assert machine_state() == before
    assert private.processes() == []
