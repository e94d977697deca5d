"""The policy's JSON Schema and approval hash."""

import json

import jsonschema
import pytest
import yaml

from podgc.errors import InputError
from podgc.kube.selectors import Selector
from podgc.policy.loader import build_json_schema
from podgc.policy.scope import Scope
from tests.support.generated import ROOT, render_generated_files
from tests.support.planning import load_policy

EXAMPLES = sorted((ROOT / "examples/policies").glob("*.yaml"))


def test_approval_hash_depends_on_scope_and_non_default_settings():
    def compute_hash(text, scope=Scope()):  # noqa: B008
        return load_policy(text).compute_approval_hash(scope)

    defaults = "{minAge: 1m, threshold: 12500, brake: 100, maxTtl: never, ttl: {}, overrides: []}"
    # Leases store this hash. If it changed, an upgrade of podgc would engage the brake.
    assert compute_hash("ttl: {failed: 7d}") == compute_hash("ttl: {failed: 168h}") == "3944512c"
    assert compute_hash(defaults) == compute_hash("{}")
    assert compute_hash("archive: {}") == compute_hash("archive: {maxWait: 1h}")
    different = [
        "{}",
        "ttl: {failed: 7d}",
        "ttl: {failed: 7m}",
        "exclude: {selector: a}",
        "brake: 0",
    ]
    scopes = Scope(), Scope("a"), Scope(None, Selector("a"))
    assert len({compute_hash(text, scope) for text in different for scope in scopes}) == 15


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_policies_pass_loader_and_json_schema(path):
    assert load_policy(path.read_text()).sets_retention
    jsonschema.validate(yaml.safe_load(path.read_text()), build_json_schema())


@pytest.mark.parametrize(
    "invalid_policy", [{"minAge": 60}, {"x": 1}, {"overrides": [{"match": {}}]}]
)
def test_json_schema_and_loader_reject_the_same_policies(invalid_policy):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(invalid_policy, build_json_schema())
    with pytest.raises(InputError):
        load_policy(json.dumps(invalid_policy))


def test_generated_files_are_current():
    for path, text in render_generated_files().items():
        assert path.read_text() == text, f"{path.name} is outdated: run `make generated`"
