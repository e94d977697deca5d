"""Benchmarks of the one-shot commands, compared with kubectl and jq where they apply."""

import shlex
import shutil
import time

import msgspec
import yaml

from benchmarks.measure import (
    PODGC_COMMAND,
    measure_command,
    print_comparison,
    print_result,
    start_podgc,
)
from tests.support.planning import REAL_PODS_PATH

# Exercises the retention keys, but deletes only backlog pods, so the population is unchanged.
FULL_POLICY = """
threshold: 1000000
minAge: 2m
nodeQuarantine: 1m
clusterThreshold: 1000000
ttl: {succeeded: 60d, failed: 90d, disrupted: 60d}
maxPerOwner: {succeeded: 50, failed: 50, disrupted: 20}
maxPerNamespace: 5000
exclude:
  namespaces: [kube-system, "audit-*"]
  selector: app in (app-0001,app-0002),team!=backlog
overrides:
  - name: oom
    match:
      namespaces: ["ns-1*"]
      selector: tier=batch,!canary
      ownerKinds: [Job]
      reasons: [Error]
      exitCodes: [137]
    ttl: {failed: never}
    minAge: 5m
"""
_YAML_SAMPLE_SIZE = 1000


def write_policy(plane):
    path = plane.directory / "policy.yaml"
    path.write_text(FULL_POLICY)
    return path


def _iter_objects(plane):
    """Yield each object as `kubectl get pods,nodes,ns -A` saves it: without managedFields."""
    for resource, kind in (("pods", "Pod"), ("nodes", "Node"), ("namespaces", "Namespace")):
        token = ""
        while token is not None:
            page = plane.admin.request("GET", f"/api/v1/{resource}?limit=2000&continue={token}")
            token = page["metadata"].get("continue")
            for item in page["items"]:
                item["metadata"].pop("managedFields", None)
                yield {"apiVersion": "v1", "kind": kind, **item}


def _write_dumps(population):
    """Write a JSON dump of the cluster and a YAML dump with as many pods. Return both paths.

    PyYAML is too slow to write every pod, so the YAML repeats a sample with new names and UIDs.
    """
    directory, items = population.plane.directory, []
    sample = []
    for item in _iter_objects(population.plane):
        items.append(msgspec.Raw(msgspec.json.encode(item)))
        if len(sample) < _YAML_SAMPLE_SIZE:
            sample.append(item)
    dump = msgspec.json.encode({"apiVersion": "v1", "items": items, "kind": "List"})
    (directory / "dump.json").write_bytes(msgspec.json.format(dump, indent=4))
    text = yaml.dump(sample, Dumper=yaml.CSafeDumper)
    with (directory / "dump.yaml").open("w") as file:
        file.write("apiVersion: v1\nitems:\n")
        for copy in range(population.size // _YAML_SAMPLE_SIZE):
            file.write(
                text.replace("name: pod-", f"name: pod{copy}-").replace("uid: ", f"uid: x{copy}")
            )
        file.write("kind: List\n")
    return directory / "dump.json", directory / "dump.yaml"


def _compare_costs(label, podgc_cost, peer_name, peer_cost):
    for index, unit in enumerate(("s", "MB")):
        print_comparison(label, unit, podgc_cost[index], peer_name, peer_cost[index])


def _measure_podgc(*arguments, runs=1):
    return measure_command(*PODGC_COMMAND, *arguments, runs=runs)


def _print_podgc_cost(label, *arguments, runs=1):
    print_result(label, "{:.2f} s, {:.0f} MB".format(*_measure_podgc(*arguments, runs=runs)))


def measure_startup():
    _print_podgc_cost("--help", "--help", runs=9)
    _print_podgc_cost("report -f, 30 pods", "report", "-f", REAL_PODS_PATH, runs=9)


def _find_pod_in_phase(plane, phase):
    metadata = plane.admin.list_metadata(
        f"/api/v1/pods?limit=1&fieldSelector=status.phase={phase}"
    )[0]
    return f"{metadata['namespace']}/{metadata['name']}"


def measure_all_commands(population):
    measure_live_commands(population)
    measure_file_commands(population)


def measure_live_commands(population):
    plane = population.plane
    kubeconfig_flags = ("--kubeconfig", plane.write_kubeconfig())
    policy = ("--policy", write_policy(plane))
    kubectl = (
        plane.bin_directory / "kubectl",
        *kubeconfig_flags,
        "--cache-dir",
        plane.directory / "kubectl",
    )
    cost = _measure_podgc("report", *kubeconfig_flags, runs=3)
    _compare_costs("Live report", cost, "kubectl", measure_command(*kubectl, "get", "pods", "-A"))
    for phase in ("Succeeded", "Running"):
        name = _find_pod_in_phase(plane, phase)
        _print_podgc_cost(
            f"Live explain, a {phase} pod", "explain", name, *kubeconfig_flags, *policy
        )
    name = _find_pod_in_phase(plane, "Succeeded")
    _print_podgc_cost(
        "Live explain, a Succeeded pod, default threshold", "explain", name, *kubeconfig_flags
    )
    population.add_backlog(1000)
    _print_podgc_cost(
        "sweep --qps=0, 1,000 deletions",
        "sweep",
        "-A",
        "--yes",
        "--qps=0",
        *kubeconfig_flags,
        *policy,
    )
    with start_podgc(plane, *policy) as podgc:
        started = time.monotonic()
        size = len(podgc.get("/metrics").data)
        milliseconds = (time.monotonic() - started) * 1000
        print_result("/metrics scrape", f"{milliseconds:.0f} ms, {size / 1000:.0f} kB")


def measure_file_commands(population):
    plane, (dump, yaml_dump) = population.plane, _write_dumps(population)
    label = f"report -f -o json, {dump.stat().st_size / 1e6:.0f} MB"
    cost = _measure_podgc("report", "-f", dump, "-o", "json", runs=3)
    if jq := shutil.which("jq"):
        jq_filter = '.items[] | select(.status.phase | IN("Succeeded", "Failed")) | .metadata.name'
        _compare_costs(label, cost, "jq", measure_command(jq, jq_filter, dump))
    else:
        print_result(label, "{:.2f} s, {:.0f} MB (jq is not installed)".format(*cost))
    reader = shlex.join([*PODGC_COMMAND, "report", "-f", "-", "-o", "json"])
    piped = measure_command("sh", "-c", f"cat {shlex.quote(str(dump))} | {reader}", runs=3)
    print_result("report -f - -o json, from a pipe", "{:.2f} s, {:.0f} MB".format(*piped))

    policy = "--policy", write_policy(plane), "--threshold", population.size // 4
    for output in ("table", "wide", "json", "csv"):
        _print_podgc_cost(
            f"report -f -o {output}, every key", "report", "-o", output, "-f", dump, *policy
        )
    megabytes = yaml_dump.stat().st_size / 1e6
    _print_podgc_cost(f"report -f, {megabytes:.0f} MB of YAML", "report", "-f", yaml_dump, *policy)
    _print_podgc_cost(
        "explain -f", "explain", _find_pod_in_phase(plane, "Succeeded"), "-f", dump, *policy
    )
