"""Starts child processes that cannot outlive their parent, and waits for conditions."""

import ctypes
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def spawn_process(
    command: Sequence[str | Path], log_file: Path, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start `command`. The kernel kills it when the calling thread exits, even on SIGKILL."""
    # The standard library has no wrapper for prctl(2).
    prctl = ctypes.CDLL(None).prctl
    with log_file.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            # Ctrl-C reaches only the parent, which then stops its children in order.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # noqa: PLW1509
        )


def kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        # Closing a connection leaves the port in TIME_WAIT. The kernel then does not assign it
        # as an ephemeral port, but a server that sets SO_REUSEADDR can still bind it.
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
    return port


def wait_until[T](
    condition: Callable[[], T], timeout: float = 60, poll_interval: float = 0.05
) -> T:
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} was still false after {timeout} s")
        time.sleep(poll_interval)
    return result
