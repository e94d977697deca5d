"""Isolates tests and benchmarks from the developer's cluster, cloud credentials and settings."""

import os

_SCRUBBED_PREFIXES = "PODGC_", "KUBERNETES_", "HELM_", "AWS_", "GOOGLE_", "AZURE_"
_LOOPBACK_HOSTS = "127.0.0.1", "localhost", "::1"


def scrub_environment():
    """Remove cluster, cloud and podgc variables from the environment of this process.

    Proxy variables are kept for downloads, but loopback hosts are added to NO_PROXY.
    """
    for name in list(os.environ):
        if name.upper().startswith(_SCRUBBED_PREFIXES):
            del os.environ[name]
    # If KUBECONFIG were unset, clients would fall back to ~/.kube/config.
    os.environ["KUBECONFIG"] = "/nonexistent/kubeconfig"
    if get_proxy_variables():
        hosts = ",".join(os.environ.get(name, "") for name in ("no_proxy", "NO_PROXY")).split(",")
        no_proxy = (
            "*"
            if "*" in hosts
            else ",".join(filter(None, dict.fromkeys([*hosts, *_LOOPBACK_HOSTS])))
        )
        os.environ.update(no_proxy=no_proxy, NO_PROXY=no_proxy)


def get_proxy_variables():
    return {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
