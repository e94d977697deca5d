import secrets

import pytest

pytest.register_assert_rewrite("tests.node.node", "tests.node.termination_scenarios")

from tests.node.node import Node  # noqa: E402


@pytest.fixture(scope="session")
def shared_node():
    with Node() as started:
        yield started


@pytest.fixture
def node(shared_node):
    """The session's node. Uninstalls the chart from the namespace `podgc` after each test."""
    yield shared_node
    shared_node.uninstall()


@pytest.fixture
def namespace(node):
    """The name of a new namespace that is deleted after the test."""
    name = f"test-{secrets.token_hex(3)}"
    node.create_namespace(name)
    yield name
    node.request("DELETE", f"/api/v1/namespaces/{name}")
