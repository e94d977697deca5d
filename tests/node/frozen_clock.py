"""`python -m tests.node.frozen_clock TIME ARGS...` runs podgc with its clock fixed at TIME."""

import sys
from unittest import mock

from podgc.cli.main import main
from podgc.kube.clock import ServerClock

if __name__ == "__main__":
    # TIME is a Unix timestamp. Unlike an assignment, the patch fails if `now` is renamed.
    mock.patch.object(ServerClock, "now", lambda _: float(sys.argv[1])).start()
    main(sys.argv[2:], prog_name="podgc")
