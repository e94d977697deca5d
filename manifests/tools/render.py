"""Writes the generated files under manifests/. Run it with `make manifests`."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from manifests.tools.dashboard import build_dashboard
from podgc.demo.binaries import KUBERNETES_VERSION, install
from podgc.policy.loader import build_json_schema

MANIFESTS = Path(__file__).parents[1]
CHART = MANIFESTS / "chart"
HELM_VERSION = "4.2.0"


def install_helm(version=HELM_VERSION):
    return install(f"kubernetes-helm=={version}") / "helm"


def render_values_schema():
    schema = yaml.safe_load((MANIFESTS / "tools/values.schema.yaml").read_text())
    # Helm 3 reads draft 7, which has another name for $defs.
    policy = json.loads(json.dumps(build_json_schema()).replace("#/$defs/", "#/definitions/"))
    del policy["$schema"]
    schema["definitions"] = policy.pop("$defs")
    schema["properties"]["policy"] = policy
    return _format_json(schema)


def render_plain_manifests():
    """Render the default install without the policy ConfigMap, which kustomize generates."""
    command = [install_helm(), "template", "podgc", CHART, "--namespace", "podgc"]
    command += ["--kube-version", KUBERNETES_VERSION]
    rendered = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rendered = re.sub(r"podgc-policy-\w+", "podgc-policy", rendered)
    # Only Helm reads the podgc/limits annotation, and kustomize would not update it.
    rendered = re.sub(r" +annotations:\n +podgc/limits: .*\n", "", rendered)
    documents = [
        f"---\n{document.strip()}\n"
        for document in rendered.split("---\n")
        if document.strip() and "templates/policy.yaml" not in document
    ]
    return "# Rendered from chart/ by `make manifests`. Do not edit.\n" + "".join(documents)


def _format_json(value):
    return json.dumps(value, indent=2) + "\n"


# In order: Helm reads the first two to render the third.
GENERATED = {
    "chart/values.schema.json": render_values_schema,
    "chart/files/dashboard.json": lambda: _format_json(build_dashboard()),
    "podgc.yaml": render_plain_manifests,
}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (MANIFESTS / name).write_text(generate())
