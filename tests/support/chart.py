"""Renders and installs the chart and manifests, and runs podgc with the pod's settings."""

import functools
import json
import os
import subprocess

import yaml

from manifests.tools.render import CHART, HELM_VERSION, MANIFESTS, install_helm
from podgc.demo.binaries import KUBERNETES_VERSION
from podgc.demo.objects import make_node, make_pod

PROJECT_ROOT = MANIFESTS.parent
NAMESPACE = "podgc"
SERVICE_ACCOUNT_USER = f"system:serviceaccount:{NAMESPACE}:podgc"
KINDS_BY_API_PATH = {
    "/api/v1": ["Service", "ConfigMap", "ServiceAccount"],
    "/apis/apps/v1": ["Deployment"],
    "/apis/policy/v1": ["PodDisruptionBudget"],
    "/apis/rbac.authorization.k8s.io/v1": [
        "Role",
        "RoleBinding",
        "ClusterRole",
        "ClusterRoleBinding",
    ],
}
LEASE_PATH = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/podgc"
DEPLOYMENT_PATH = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/podgc"
HELM_VERSIONS = [HELM_VERSION, "3.14.4"]
# Under this policy, each rule deletes the pod from make_pod_per_rule() that is named after it.
ALL_RULES_POLICY = {
    "threshold": 3,
    "clusterThreshold": 10,
    "nodeQuarantine": "1s",
    "ttl": {"succeeded": "1d"},
    "maxPerOwner": 1,
    "maxPerNamespace": 2,
    "remedies": [{"cause": "unschedulable", "after": "1h"}],
}
PVC_ARCHIVE_VALUES = {"existingClaim": "records"}
RETAINED_POD_NAMES = {"running", "newest", "second-newest", "elsewhere"}


def make_pod_per_rule():
    return [
        make_node("node-down", ready=False, out_of_service=True),
        make_pod("out-of-service", "Running", node="node-down", grace=30, age=1),
        make_pod("orphaned", "Running", node="node-gone"),
        make_pod("unscheduled", "Pending", node=None, grace=30, age=1),
        make_pod("ttl", namespace="ci", age=2 * 86400),
        make_pod("newest", namespace="ci", owner="Job/build", age=100),
        make_pod("owner-cap", namespace="ci", owner="Job/build", age=200),
        make_pod("second-newest", "Failed", namespace="ci", age=300),
        make_pod("namespace-cap", namespace="ci", age=400),
        make_pod("elsewhere", age=500),
        make_pod("terminated", age=600),
        make_pod("stuck", "Pending", node=None, age=7200),
        make_pod("running", "Running"),
    ]


def run_helm(*args, values=None, version=HELM_VERSION):
    """Run Helm. `values` is a mapping, or the text of a values file."""
    text = values if isinstance(values, str) else json.dumps(values)
    command = [install_helm(version), *args, *([] if values is None else ["--values", "-"])]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def run_helm_template(values=None, *, release="podgc", namespace=NAMESPACE, version=HELM_VERSION):
    args = [release, CHART, "--namespace", namespace, "--kube-version", KUBERNETES_VERSION]
    return run_helm("template", *args, values=values, version=version)


@functools.cache
def _render_cached(text, **options):
    result = run_helm_template(text, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def render_chart(values=None, **options):
    rendered = _render_cached(
        values if isinstance(values, str) else json.dumps(values or {}), **options
    )
    return [document for document in yaml.load_all(rendered, yaml.CSafeLoader) if document]


def get_render_error(values, **options):
    """Assert that `helm template` rejects `values`, and return its stderr."""
    result = run_helm_template(values, **options)
    assert result.returncode != 0
    return result.stderr


def get_object_by_kind(kind, objects):
    (manifest,) = (candidate for candidate in objects if candidate["kind"] == kind)
    return manifest


def get_pod_template(objects):
    return get_object_by_kind("Deployment", objects)["spec"]["template"]


def get_container(objects):
    (container,) = get_pod_template(objects)["spec"]["containers"]
    return container


def get_container_env(objects):
    return {variable["name"]: variable.get("value") for variable in get_container(objects)["env"]}


def get_mount_and_volume(objects, path):
    """Return the container's volume mount at `path`, and the volume that it refers to."""
    (mount,) = (
        mount for mount in get_container(objects)["volumeMounts"] if mount["mountPath"] == path
    )
    volumes = {volume["name"]: volume for volume in get_pod_template(objects)["spec"]["volumes"]}
    return mount, volumes[mount["name"]]


def get_config_maps(objects):
    return {
        manifest["metadata"]["name"]: manifest
        for manifest in objects
        if manifest["kind"] == "ConfigMap"
    }


def get_settings_config_map(objects):
    return get_config_maps(objects)[
        get_object_by_kind("Deployment", objects)["metadata"]["name"] + "-settings"
    ]


def get_mounted_policy(objects):
    """Return the policy text, following PODGC_POLICY to its mount, volume and ConfigMap."""
    mount, volume = get_mount_and_volume(objects, get_container_env(objects)["PODGC_POLICY"])
    return get_config_maps(objects)[volume["configMap"]["name"]]["data"][mount["subPath"]]


def get_granted_permissions(objects):
    """Return every (resource, verb) that the roles in `objects` allow."""
    return {
        (resource, verb)
        for role in objects
        for rule in role.get("rules", ())
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def _get_object_path(manifest):
    """Return the API path of a manifest whose kind is in KINDS_BY_API_PATH."""
    (api,) = (api for api, kinds in KINDS_BY_API_PATH.items() if manifest["kind"] in kinds)
    metadata = manifest["metadata"]
    namespace_path = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    return f"{api}{namespace_path}/{manifest['kind'].lower()}s/{metadata['name']}"


class Install:
    """One test's install of podgc, in a namespace with the `restricted` Pod Security level."""

    def __init__(self, cluster):
        self.cluster, self._request = cluster, cluster.admin.request
        cluster.admin.ensure_namespaces([NAMESPACE, "ci"])
        namespace = yaml.safe_load((MANIFESTS / "namespace.yaml").read_text())
        # Without this annotation, a later `kubectl apply` prints a warning.
        last_applied = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(namespace)}
        namespace["metadata"]["annotations"] = last_applied
        self._request("PATCH", f"/api/v1/namespaces/{NAMESPACE}", namespace)

    def remove(self):
        for manifest in self.refresh_objects().objects:
            self._request("DELETE", _get_object_path(manifest))
        self._request(
            "DELETE", f"/api/v1/namespaces/{NAMESPACE}/secrets?labelSelector=owner%3Dhelm"
        )

    def run_helm(self, *args, user="admin", **options):
        kubeconfig = self.cluster.plane.write_kubeconfig(user)
        return run_helm(*args, "-n", NAMESPACE, "--kubeconfig", kubeconfig, **options)

    def apply_chart(self, user="admin", **values):
        result = self.run_helm("upgrade", "--install", "podgc", CHART, user=user, values=values)
        assert result.returncode == 0, result.stderr
        return self.refresh_objects()

    def apply_kustomization(self, policy=None):
        """Apply manifests/. With `policy`, apply it through the overlay in docs/install.md."""
        directory = MANIFESTS
        if policy:
            directory = self.cluster.directory / "overlay"
            directory.mkdir(exist_ok=True)
            generator = {"name": "podgc-policy", "namespace": NAMESPACE, "behavior": "replace"}
            generator["options"] = {"immutable": True}
            overlay = {
                "resources": [os.path.relpath(MANIFESTS, directory)],
                "images": [{"name": "podgc", "newName": "registry.example.com/podgc"}],
                "configMapGenerator": [generator | {"files": ["policy.yaml"]}],
            }
            (directory / "kustomization.yaml").write_text(json.dumps(overlay))
            (directory / "policy.yaml").write_text(json.dumps(policy))
        self.cluster.run_kubectl("apply", "-k", directory, "--warnings-as-errors")
        return self.refresh_objects()

    def refresh_objects(self):
        label_selector = "labelSelector=app.kubernetes.io/name%3Dpodgc"
        self.objects = [
            manifest | {"kind": kind}
            for api, kinds in KINDS_BY_API_PATH.items()
            for kind in kinds
            for manifest in self._request("GET", f"{api}/{kind.lower()}s?{label_selector}")["items"]
        ]
        return self

    def revoke(self, resource, verb):
        """Remove one (resource, verb) permission from every installed role."""
        for role in self.objects:
            if (resource, verb) in get_granted_permissions([role]):
                role["rules"] = [
                    rule | {"resources": [rule_resource], "verbs": [allowed_verb]}
                    for rule in role["rules"]
                    for rule_resource in rule["resources"]
                    for allowed_verb in rule["verbs"]
                    if (rule_resource, allowed_verb) != (resource, verb)
                ]
                self._request("PATCH", _get_object_path(role), {"rules": role["rules"]})

    def create_token(self):
        account = get_pod_template(self.objects)["spec"]["serviceAccountName"]
        return self.cluster.admin.create_service_account_token(NAMESPACE, account)

    def get_pod_run_options(self):
        """Return the `kubeconfig` and `env` with which a host process acts as the pod."""
        policy = self.cluster.directory / "mounted-policy.yaml"
        policy.write_text(get_mounted_policy(self.objects))
        host_overrides = {"PODGC_POLICY": str(policy), "PODGC_LEASE_NAMESPACE": NAMESPACE}
        if directory := get_container_env(self.objects).get("PODGC_ARCHIVE"):
            assert "persistentVolumeClaim" in get_mount_and_volume(self.objects, directory)[1]
            host_overrides["PODGC_ARCHIVE"] = str(self.cluster.directory / "claim")
        return {
            "kubeconfig": self.cluster.plane.write_kubeconfig("account", token=self.create_token()),
            "env": get_container_env(self.objects) | host_overrides,
        }

    def start_controller(self):
        return self.cluster.start_controller(**self.get_pod_run_options())

    def get_requested_permissions(self, *codes):
        """Return (resource, verb) of the ServiceAccount's requests whose status is in `codes`."""
        return {
            ("/".join(filter(None, map(target.get, ("resource", "subresource")))), event["verb"])
            for event in self.cluster.get_audit_events(SERVICE_ACCOUNT_USER)
            if (target := event.get("objectRef"))
            and event.get("responseStatus", {}).get("code") in codes
            # Access reviews need no granted permission: every authenticated user may create them.
            and target["resource"] != "selfsubjectaccessreviews"
        }
