"""A client key reaches OpenSSL through a pipe, which has a limited capacity and cannot seek."""

import psutil
import pytest
import trustme

from podgc.demo.processes import wait_until
from podgc.kube.auth.credentials import CredentialProvider
from podgc.kube.auth.kubeconfig import ClientConfig, Cluster, User
from podgc.kube.errors import ApiError


def issue_certificate():
    issued = trustme.CA().issue_cert("client.invalid")
    return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()


async def load_credential(certificate, key):
    user = User(client_certificate_data=certificate, client_key_data=key)
    config = ClientConfig("main", Cluster(server="https://127.0.0.1"), user, "default")
    return await CredentialProvider(config).get_current()


async def test_chain_larger_than_pipe_capacity_loads_without_leaking_descriptors():
    certificate, key = issue_certificate()
    chain = certificate * (2**17 // len(certificate))
    descriptor_count = psutil.Process().num_fds()

    for _ in range(10):
        await load_credential(chain, key)

    # The writer threads close their descriptors asynchronously.
    wait_until(lambda: psutil.Process().num_fds() <= descriptor_count, timeout=5)


@pytest.mark.parametrize("invalid_key", [b"not PEM", issue_certificate()[1]], ids=["text", "other"])
async def test_invalid_key_is_reported_as_mismatch(invalid_key):
    certificate, _ = issue_certificate()

    with pytest.raises(ApiError, match="must be a matching pair"):
        await load_credential(certificate, invalid_key)
