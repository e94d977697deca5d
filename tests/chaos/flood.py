"""The normal workload, plus finished pods at the highest rate that podgc can delete."""

from podgc.demo.objects import make_pod
from tests.chaos.policy import GANG_KIND, Caps
from tests.chaos.workload import NEVER_EXPIRES, Workload
from tests.support.objects import add_owner

# Large enough that many pods are near each cap. Headroom is disabled, because verifying it scans
# all pods for each deletion.
CAPS = Caps(owner=20, namespace=150, threshold=400, cluster_threshold=10**9)
_NAMESPACES = ("default", "default", "default", "busy", "busy", "quiet", "other")
_BACKLOG_POD_COUNT = 1500
_PODS_PER_STEP = 40


class FloodWorkload(Workload):
    def __init__(self, *args):
        super().__init__(*args)
        self._seeded_count = self._protected_count = 0
        self.seed_objects(
            *(
                self._make_pod("Running", ns, owner=f"{GANG_KIND}/never-finishes")
                for ns in _NAMESPACES
            )
        )

    def run_step(self):
        super().run_step()
        if self._history.pod_count - self._protected_count < _BACKLOG_POD_COUNT:
            self.seed_objects(*(p for _ in range(_PODS_PER_STEP) for p in self._make_random_pods()))

    def _make_random_pods(self):
        namespace, draw = self.rng.choice(_NAMESPACES), self.rng.random()
        phase = self.rng.choice(("Succeeded", "Failed"))
        if draw < 0.02:
            protected_pods = self._make_protected_pods(phase, namespace)
            self._protected_count += len(protected_pods)
            return protected_pods
        if draw < 0.05:
            driver = self._make_pod(phase, namespace)
            return [driver, add_owner(driver, self._make_pod(phase, namespace))]
        if draw < 0.1:
            return [self._make_pod(self.rng.choice((phase, "Running")), namespace, node="lost")]
        if draw < 0.4:
            owner = f"Job/batch-{self.rng.randrange(2)}"
            return [self._make_pod(phase, namespace, owner=owner, annotations=NEVER_EXPIRES)]
        return [
            self._make_pod(phase, namespace, annotations=NEVER_EXPIRES if draw < 0.75 else None)
        ]

    def _make_protected_pods(self, phase, namespace):
        driver = self._make_pod(phase, namespace)
        return self.rng.choice(
            [
                [self._make_pod(phase, namespace, annotations={"podgc/keep": "true"})],
                [self._make_pod(phase, namespace, owner=f"{GANG_KIND}/never-finishes")],
                [add_owner(driver, self._make_pod("Running", namespace)), driver],
            ]
        )

    def _make_pod(self, phase, namespace, **options):
        self._seeded_count += 1
        age = self.rng.uniform(0, 10)
        return make_pod(
            f"flood-{self._seeded_count}", phase, namespace=namespace, age=age, **options
        )
