"""`python in_cluster.py DIRECTORY ARGS...` runs podgc with its ServiceAccount in DIRECTORY."""

import sys
from pathlib import Path

from podgc.cli.main import main
from podgc.kube.auth import kubeconfig

if __name__ == "__main__":
    # Reading the attribute raises AttributeError after a rename. Only assigning it would not.
    assert isinstance(kubeconfig._SERVICE_ACCOUNT_DIRECTORY, Path)
    kubeconfig._SERVICE_ACCOUNT_DIRECTORY = Path(sys.argv[1])
    main(sys.argv[2:], prog_name="podgc")
