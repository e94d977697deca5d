"""Pod states and etcd changes that the tests of the checkers share."""

import math
from dataclasses import replace

from tests.chaos.history import NODE, POD, Change
from tests.chaos.policy import Caps
from tests.chaos.states import NodeState, PodState

CAPS = Caps(owner=2, namespace=3, threshold=4, cluster_threshold=8)
FINISHED_POD = PodState("a", "ns", "a", "node", "Succeeded", 100, 100, ttl=3, min_age=2)
NO_TTL_POD = replace(FINISHED_POD, ttl=math.inf)


def make_newer_pods(template, names, **changes):
    """Return a copy of `template` for each of `names`, finished 1 s after FINISHED_POD."""
    return [replace(template, uid=name, name=name, finished_at=101, **changes) for name in names]


def make_creations(*pods):
    """Return the changes that create the node named `node`, and then `pods`, at time 100."""
    node_creation = Change(0, 100, NODE, "node", NodeState(out_of_service=False))
    return [node_creation, *(Change(n, 100, POD, pod.key, pod) for n, pod in enumerate(pods, 1))]
