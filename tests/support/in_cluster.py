"""A podgc entry point that takes the ServiceAccount directory as its first argument."""

# Runs podgc with the service account directory given by the first argument.
IN_CLUSTER_PROGRAM = """\
import pathlib, sys
from podgc.cli.main import main
from podgc.kube.auth import kubeconfig
kubeconfig._SERVICE_ACCOUNT_DIRECTORY = pathlib.Path(sys.argv.pop(1))
main()
"""
