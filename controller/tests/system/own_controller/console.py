"""Runs p4runtime-shell for a test, under the shell's own Python.

Each line of input is an expression. Each line of output is its value or its error, in JSON.
"""

import json
import os
import sys

from p4runtime_sh import shell
from p4runtime_sh.p4runtime import SSLOptions


def entry(table, action=None, priority=0, params=(), **match):
    made = shell.TableEntry(table)(action=action) if action else shell.TableEntry(table)
    for name, value in match.items():
        made.match[name] = str(value)
    for name, value in dict(params).items():
        made.action[name] = str(value)
    return made(priority=priority) if priority else made


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    names = {**vars(shell), "shell": shell, "entry": entry, "SSLOptions": SSLOptions}
    for line in sys.stdin:
        try:
            answer = {"value": eval(line, names)}
        except (Exception, SystemExit) as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=lambda _: None), file=answers, flush=True)
    os._exit(0)  # the shell's threads never end


if __name__ == "__main__":
    main()
