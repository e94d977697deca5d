"""Docs and examples that `make generated` derives from the code. A test fails if they drift."""

import json
import uuid
from pathlib import Path

import click

from podgc.cli.main import main
from podgc.demo.objects import make_sample_cluster
from podgc.policy.loader import build_json_schema
from podgc.util.time import parse_time
from tests.support.objects import make_namespace

ROOT = Path(__file__).parents[2]
RECIPES = (
    *("ci", "batch", "ml", "spot", "teams"),
    *("from-kube-cleanup-operator", "from-kube-janitor", "from-descheduler"),
)
_RECIPES_PAGE = """\
# Recipes

Each recipe is a complete [policy](policy.md), and a file in
[examples/policies](../examples/policies).
Try one on the sample cluster, and then, without `-f`, on your own. `report` is read-only.

```sh
podgc report -f examples/cluster.json --policy examples/policies/ml.yaml
```

To install one, put it under `policy:` in the chart's values, and
[roll it out](install.md#roll-out-a-policy).
"""
_FLAGS_PAGE = """\
# Flags and environment variables

This page is generated from the commands; `podgc COMMAND --help` has the same text.

A flag overrides its environment variable. An empty value is an error, and so is a repeated `-n`,
`-l` or `--policy`. An unknown environment variable that starts with `PODGC_`, in any letter case,
is an error that names the nearest valid one. The exceptions are those that Kubernetes sets for a
Service named `podgc` or `podgc-…`, such as `PODGC_PORT`.

| Flag | Environment variable | Default | Commands | Meaning |
|---|---|---|---|---|
"""


def render_flag_rows():
    """Yield one table row for each distinct option, with the commands that share it."""
    commands_by_option = {}
    for name, command in main.commands.items():
        for option in (each for each in command.params if isinstance(each, click.Option)):
            default = option.to_info_dict()["default"]
            choices = getattr(option.type, "choices", ())
            cells = (
                ", ".join(f"`{flag}`" for flag in option.opts),
                ", ".join(f"`{variable}`" for variable in option.envvar or ()),
                f"`{default}`" if default else "",
                (option.help or "") + (f" One of {', '.join(choices)}." if choices else ""),
            )
            commands_by_option.setdefault(cells, []).append(name)
    for cells, names in sorted(commands_by_option.items(), key=get_long_flag):
        flags, variables, default, meaning = cells
        yield f"| {flags} | {variables} | {default} | {', '.join(names)} | {meaning.strip()} |\n"


def get_long_flag(row):
    return row[0][0].partition("--")[2]


def render_recipe(name):
    """The leading comment of a recipe file has its title and its description."""
    comment, _, settings = (ROOT / f"examples/policies/{name}.yaml").read_text().partition("\n\n")
    _, title, _, *lines = (line[2:] for line in comment.splitlines())
    description = "\n".join(lines)
    return f"\n## {title}\n\n`{name}.yaml`. {description}\n\n```yaml\n{settings}```\n"


def render_generated_files():
    objects = make_sample_cluster(parse_time("2027-01-01T12:00:00Z"))
    objects += map(
        make_namespace, sorted({o["metadata"].get("namespace", "") for o in objects} - {""})
    )
    for item in objects:
        metadata = item["metadata"]
        metadata["uid"] = str(uuid.uuid5(uuid.NAMESPACE_URL, metadata["name"]))
        if item["kind"] == "Pod" and "containerStatuses" not in item["status"]:
            write = {"subresource": "status", "time": item["status"]["startTime"]}
            metadata["managedFields"] = [{"manager": "kubelet", "operation": "Update", **write}]
    items = ",\n".join(map(json.dumps, objects))
    return {
        ROOT / "docs/policy.schema.json": json.dumps(build_json_schema(), indent=2) + "\n",
        ROOT / "docs/recipes.md": _RECIPES_PAGE + "".join(map(render_recipe, RECIPES)),
        ROOT / "docs/flags.md": _FLAGS_PAGE + "".join(render_flag_rows()),
        ROOT / "examples/cluster.json": f'{{"items": [\n{items}\n], "kind": "List"}}\n',
    }


if __name__ == "__main__":
    for path, text in render_generated_files().items():
        path.write_text(text)
