"""Runs a command on a pseudo-terminal."""

import os
import pty
import select
import subprocess
from contextlib import suppress

from podgc.demo.processes import kill_process, wait_until


class Terminal:
    def __init__(self, cluster, *command, env=None):
        self._keyboard, screen = pty.openpty()
        self.text, env = "", os.environ | {"TERM": "xterm", "COLUMNS": "60"} | (env or {})
        self.process = subprocess.Popen(
            command, stdin=screen, stdout=screen, stderr=screen, env=env, start_new_session=True
        )
        cluster.cleanup.callback(os.close, self._keyboard)
        cluster.cleanup.callback(os.close, screen)
        cluster.cleanup.callback(kill_process, self.process)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def wait_for(self, text):
        def is_shown():
            while select.select([self._keyboard], [], [], 0)[0]:
                self.text += os.read(self._keyboard, 2**16).decode(errors="replace")
            return text in self.text

        with suppress(TimeoutError):
            wait_until(is_shown)
        assert text in self.text
