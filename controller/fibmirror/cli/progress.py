"""Shows a progress bar while `wait` runs at a terminal."""

import threading
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fibmirror.api.client import Client
from fibmirror.errors import FibmirrorError
from fibmirror.process.terminal import escape

_POLL_SECONDS = 0.5


def wait(client: Client, timeout: float) -> None:
    doing = TextColumn("{task.description}", markup=False)
    columns = doing, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    done = threading.Event()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        threading.Thread(target=_follow, args=(client, bar, done), daemon=True).start()
        try:
            client.wait(timeout)
        finally:
            done.set()


def _follow(client: Client, bar: Progress, done: threading.Event) -> None:
    task = bar.add_task("waiting for a controller", total=None, visible=False)
    while not done.wait(_POLL_SECONDS):
        with suppress(FibmirrorError):
            status = client.status()
            written, backlog = status["routes"]["total"], status["backlog"]
            doing = (
                "writing routes" if backlog else f"waiting for {status['waiting_for'] or 'a round'}"
            )
            total = written + backlog or None
            bar.update(task, description=escape(doing), completed=written, total=total)
        bar.update(task, visible=True)
