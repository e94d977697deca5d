"""Creates rich consoles with markup disabled, and shows progress bars on stderr."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy import rich.progress as rich_progress
lazy from rich.console import Console

_MIN_WIDTH, _MAX_WIDTH = 20, 10_000
# A shorter step gets no progress bar, because the bar would only flicker.
_MIN_STEP_SECONDS = 0.1


def create_console(*, stderr: bool = False) -> Console:
    # rich would use COLUMNS=0 as the width, whereas shutil ignores invalid values.
    columns, lines = shutil.get_terminal_size()
    width = min(max(columns, _MIN_WIDTH), _MAX_WIDTH)
    return Console(
        stderr=stderr, width=width, height=lines, markup=False, emoji=False, highlight=False
    )


class ProgressBar:
    # Bars appear `delay_seconds` after `started_at`. All steps of a command share that delay.
    started_at, delay_seconds = time.monotonic(), 1.0

    def __init__(self, label: str) -> None:
        self._state: tuple[int, int | None, str] = 0, None, label
        self._display: rich_progress.Progress | None = None
        self._lock = threading.Lock()

    def update(self, done: int, total: int | None, label: str | None = None) -> None:
        with self._lock:
            self._state = done, total, label or self._state[2]
            if self._display:
                task = self._display.task_ids[0]
                self._display.update(task, completed=done, total=total, description=label)

    def print_above(self, lines: str) -> None:
        with self._lock:
            if self._display and lines:
                self._display.console.out(lines, end="")
            else:
                sys.stderr.write(lines)

    def show(self) -> None:
        with self._lock:
            # The import of rich releases the GIL at every file read, and would then wait a full
            # switch interval for the busy main thread.
            switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(switch_interval / 50)
            columns = rich_progress  # The first use triggers the lazy import.
            sys.setswitchinterval(switch_interval)
            self._display = display = columns.Progress(
                columns.TextColumn("{task.description}"),
                columns.BarColumn(),
                columns.TaskProgressColumn(),
                columns.TimeElapsedColumn(),
                console=create_console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            done, total, label = self._state
            display.add_task(label, total=total, completed=done)
            display.tasks[0].start_time = self.started_at
            display.start()

    def hide(self) -> None:
        if self._display:
            self._display.stop()


def restart_progress_delay() -> None:
    """Restart the delay and the elapsed time, to exclude the time spent at a prompt."""
    ProgressBar.started_at = time.monotonic()


@contextmanager
def show_progress(label: str) -> Iterator[ProgressBar]:
    """Show a transient progress bar if stderr is a terminal and the delay has passed."""
    bar = ProgressBar(label)
    if not sys.stderr.isatty():
        yield bar
        return
    remaining = ProgressBar.started_at + ProgressBar.delay_seconds - time.monotonic()
    timer = threading.Timer(max(remaining, _MIN_STEP_SECONDS), bar.show)
    timer.daemon = True
    timer.start()
    try:
        yield bar
    finally:
        timer.cancel()
        timer.join()
        bar.hide()
