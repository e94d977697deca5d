"""The RBAC permissions that the chart grants for remedies match those that podgc requires."""

import json

import pytest

from podgc.controller.executor import get_remedy_permissions
from podgc.model import JOB_TRACKING_FINALIZER
from podgc.policy.loader import parse_policy
from podgc.policy.schema import REMEDY_CAUSES
from tests.support.chart import get_granted_permissions, get_render_error, render_chart

REMEDIES = [
    *({"cause": cause} for cause in REMEDY_CAUSES if cause != "finalizer"),
    {"cause": "finalizer", "finalizers": ["a.b/c"]},
    {"cause": "finalizer", "finalizers": ["a.b/c", f" {JOB_TRACKING_FINALIZER}"]},
]


@pytest.mark.parametrize("remedy", REMEDIES, ids=lambda remedy: remedy["cause"])
def test_chart_grants_remedy_permissions_or_rejects_scope(remedy):
    policy = {"remedies": [remedy | {"after": "1h"}]}
    required = {
        ("/".join(filter(None, (permission.resource, permission.subresource))), permission.verb)
        for permission in get_remedy_permissions(
            parse_policy(json.dumps(policy).encode(), "test"), "ci"
        )
    }
    minimal_scope = {"namespace": "ci", "markFailed": False}
    permission_by_flag = {"markFailed": ("pods/status", "patch"), "readNodes": ("nodes", "get")}
    missing_flags = {
        key: True for key, permission in permission_by_flag.items() if permission in required
    }
    if missing_flags:
        message = get_render_error({"scope": minimal_scope, "policy": policy})
        assert f"policy.remedies[0], for the cause {remedy['cause']}" in message
        assert {
            key for key in permission_by_flag if f"scope.{key}=true" in message
        } == missing_flags.keys()

    scope = {"scope": minimal_scope | missing_flags}
    assert (
        get_granted_permissions(render_chart(scope | {"policy": policy}))
        == get_granted_permissions(render_chart(scope)) | required
    )
    # A dry run makes the same live reads.
    dry_run_values, read_permissions = (
        scope | {"dryRun": True},
        {permission for permission in required if permission[1] == "get"},
    )
    assert (
        get_granted_permissions(render_chart(dry_run_values | {"policy": policy}))
        == get_granted_permissions(render_chart(dry_run_values)) | read_permissions
    )


def test_namespace_permissions_are_granted_only_for_annotations():
    def get_namespace_verbs(values):
        return {
            verb
            for resource, verb in get_granted_permissions(render_chart(values))
            if resource == "namespaces"
        }

    assert get_namespace_verbs({}) == {"list", "watch"}
    assert get_namespace_verbs({"scope": {"namespace": "ci"}}) == {"get"}
    assert get_namespace_verbs({"policy": {"namespaceAnnotations": False}}) == set()
