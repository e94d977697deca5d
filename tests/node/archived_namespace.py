"""Helpers for a namespace whose pods podgc archives."""

import json

from podgc.demo.processes import wait_until

# A pod expires only once it has the label `read`, so that kubectl can read its logs first.
POLICY = {
    "minAge": "1s",
    "overrides": [
        {"name": "read", "match": {"selector": "read"}, "ttl": {"succeeded": "1s", "failed": "1s"}}
    ],
}
TTL_REASON_PREFIX = "Deleted by podgc, rule ttl"
TIMEOUT_SECONDS = 240


class ArchivedNamespace:
    def __init__(self, node, namespace, address, env_vars=None):
        self.node, self.namespace = node, namespace
        self._env = {"PODGC_ARCHIVE": str(address), **(env_vars or {})}

    def apply(self, workload):
        workload["metadata"]["namespace"] = self.namespace
        self.node.apply(workload)

    def wait_for(self, prefix, predicate):
        """Return the first pod name with `prefix` whose status satisfies `predicate`."""

        def find_names():
            pods = self.node.list_pods(self.namespace).items()
            return [
                name for name, pod in pods if name.startswith(prefix) and predicate(pod["status"])
            ]

        return min(wait_until(find_names, TIMEOUT_SECONDS, poll_interval=1))

    def wait_until_finished(self, prefix):
        return self.wait_for(prefix, lambda status: status["phase"] in ("Succeeded", "Failed"))

    def run_kubectl(self, *args, check=True):
        return self.node.run_kubectl("-n", self.namespace, *args, check=check)

    def run_podgc(self, *args, check=True):
        return self.node.run_podgc(*args, "-n", self.namespace, env=self._env, check=check)

    def expire(self, name):
        self.run_kubectl("label", "pod", name, "read=yes")

    def evict(self, name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        self.node.request("POST", path, body)

    def explain_after_deletion(self, name):
        """Wait until pod `name` is deleted and archived. Return `podgc explain -o json`."""

        def try_explain():
            explanation = json.loads(
                self.run_podgc("explain", name, "-o", "json", check=False).stdout or "{}"
            )
            return explanation.get("deletedAt") and explanation

        wait_until(
            lambda: name not in self.node.list_pods(self.namespace),
            TIMEOUT_SECONDS,
            poll_interval=1,
        )
        return wait_until(try_explain, poll_interval=1)

    def read_logs(self, *args):
        return self.run_podgc("logs", *args).stdout
