"""`make test-image`: builds the image with buildah, and runs it with runc using the chart's pod
spec.
"""

import json
import secrets
import ssl
import subprocess
from pathlib import Path

import pytest

from podgc.demo.processes import find_free_port, spawn_process, wait_until
from tests.support.chart import (
    ALL_RULES_POLICY,
    NAMESPACE,
    PROJECT_ROOT,
    RETAINED_POD_NAMES,
    get_container,
    get_container_env,
    get_mounted_policy,
    get_pod_template,
    make_pod_per_rule,
)

pytestmark = pytest.mark.system

CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The built image's root directory and its OCI configuration."""
    storage_directory = tmp_path_factory.mktemp("buildah")

    def run_buildah(*args):
        storage_flags = [
            "--root",
            storage_directory / "root",
            "--runroot",
            storage_directory / "run",
            "--storage-driver",
            "vfs",
        ]
        return run_command("buildah", *storage_flags, *args)

    base = run_buildah("from", "scratch")
    run_buildah("add", base, PROJECT_ROOT / "build/install/base.tar", "/")
    # Give pip the host's CA bundle, in case a TLS proxy is in front of the package index.
    run_buildah("config", "--env", f"PIP_CERT={CA_BUNDLE}", base)
    run_buildah("commit", "--rm", base, "localhost/base")
    host_ca_bundle = ssl.get_default_verify_paths().cafile or CA_BUNDLE
    options = ["--pull-never", "--network", "host", "--volume", f"{host_ca_bundle}:{CA_BUNDLE}:ro"]
    run_buildah(
        "build", *options, "--build-arg", "BASE=localhost/base", "-t", "podgc", PROJECT_ROOT
    )
    config = json.loads(run_buildah("inspect", "--type", "image", "podgc"))["OCIv1"]["config"]
    yield Path(run_buildah("mount", run_buildah("from", "--pull-never", "podgc"))), config
    run_buildah("rm", "--all")
    run_buildah("rmi", "--all", "--force")


def write_bundle(bundle, image, install):
    """Write the runc bundle that a kubelet would derive from the installed pod template."""
    root, config = image
    plane, objects = install.cluster.plane, install.objects
    account_directory = bundle / "account"
    account_directory.mkdir(parents=True)
    (account_directory / "token").write_text(install.create_token())
    (account_directory / "namespace").write_text(NAMESPACE)
    (account_directory / "ca.crt").write_text(plane.ca_file.read_text())
    (bundle / "policy").write_text(get_mounted_policy(objects))
    mounts = {
        "/var/run/secrets/kubernetes.io/serviceaccount": account_directory,
        get_container_env(objects)["PODGC_POLICY"]: bundle / "policy",
    }
    env = get_container_env(objects) | {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": plane.port,
        "PODGC_LISTEN": f"127.0.0.1:{find_free_port()}",
    }
    user = get_pod_template(objects)["spec"]["securityContext"]
    security = get_container(objects)["securityContext"]

    run_command("runc", "spec", "--bundle", bundle)
    spec = json.loads((bundle / "config.json").read_text())
    spec["root"] = {"path": str(root), "readonly": security["readOnlyRootFilesystem"]}
    spec["process"] |= {
        "terminal": False,
        "user": {"uid": user["runAsUser"], "gid": user["runAsGroup"]},
        "args": config["Entrypoint"] + get_container(objects)["args"],
        "env": config["Env"] + [f"{name}={value}" for name, value in env.items()],
        "capabilities": {},
        "noNewPrivileges": not security["allowPrivilegeEscalation"],
    }
    spec["mounts"] = [
        mount for mount in spec["mounts"] if mount["destination"] in ("/proc", "/dev")
    ]
    spec["mounts"] += [
        {
            "destination": destination,
            "source": str(source),
            "type": "bind",
            "options": ["bind", "ro"],
        }
        for destination, source in mounts.items()
    ]
    # Use the host network, because the sandbox listens only on loopback.
    spec["linux"]["namespaces"] = [
        namespace for namespace in spec["linux"]["namespaces"] if namespace["type"] != "network"
    ]
    (bundle / "config.json").write_text(json.dumps(spec))


def test_image_is_non_root_precompiled_and_has_no_build_tools(image):
    root, config = image
    assert config["User"] == "65532:65532"
    (packages,) = root.glob("opt/podgc/lib/*/site-packages")
    (stdlib_package,) = root.glob(f"usr/local/lib/{packages.parent.name}/asyncio")
    for directory in (packages / "podgc", packages / "aiohttp", stdlib_package):
        compiled = {path.name.partition(".")[0] for path in directory.glob("__pycache__/*.pyc")}
        assert compiled == {path.stem for path in directory.glob("*.py")} != set()
    assert not {"pip", "hatchling"} & {path.name for path in packages.iterdir()}


def test_container_deletes_pods_and_stops_cleanly(image, install, cluster, tmp_path):
    install.apply_chart(policy=ALL_RULES_POLICY)
    cluster.seed_objects(*make_pod_per_rule())
    write_bundle(tmp_path / "bundle", image, install)
    runc, name = ("runc", "--root", tmp_path / "runc"), f"podgc-{secrets.token_hex(4)}"
    log = tmp_path / "container.log"
    process = spawn_process([*runc, "run", "--bundle", tmp_path / "bundle", name], log)
    cluster.cleanup.callback(subprocess.run, [*runc, "delete", "--force", name], check=False)

    wait_until(lambda: process.poll() is not None or cluster.list_pod_names() == RETAINED_POD_NAMES)
    assert cluster.list_pod_names() == RETAINED_POD_NAMES, log.read_text()
    assert install.get_requested_permissions(403) == set()

    def run_in_container(*command):
        return run_command(*runc, "exec", name, *command)

    assert run_in_container("cat", "/proc/1/cmdline").split("\0")[1:3] == [
        "/opt/podgc/bin/podgc",
        "run",
    ]
    assert run_in_container("stat", "--format=%u:%g", "/proc/1") == "65532:65532"
    assert "Read-only file system" in run_in_container("sh", "-c", "! touch /tmp/probe 2>&1")
    explained = json.loads(run_in_container("podgc", "explain", "ci/newest", "-o", "json"))
    assert explained["action"] == "keep"
    assert explained["dueAt"], "only the installed policy has a TTL"

    lease = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/podgc"
    assert cluster.admin.request("GET", lease)["spec"]["holderIdentity"]
    run_command(*runc, "kill", name, "TERM")
    assert process.wait(30) == 0, log.read_text()
    assert not cluster.admin.request("GET", lease)["spec"].get("holderIdentity")
    # `explain` attempts these reads, and tolerates a 403.
    assert install.get_requested_permissions(403) == {("jobs", "get"), ("namespaces", "get")}
