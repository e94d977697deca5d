"""What the chart renders for an archive, and which archive values it rejects."""

import pytest

from podgc.archive.store import parse_address
from tests.support.chart import (
    HELM_VERSIONS,
    PVC_ARCHIVE_VALUES,
    get_container,
    get_container_env,
    get_granted_permissions,
    get_mount_and_volume,
    get_object_by_kind,
    get_pod_template,
    get_render_error,
    get_settings_config_map,
    render_chart,
)


@pytest.mark.parametrize("version", HELM_VERSIONS)
def test_bucket_archive_gets_identity_environment_and_spool_volume(version):
    url, role_annotation = "s3://records/clusters/a.1", {"eks.amazonaws.com/role-arn": "arn:podgc"}
    extra_env = [
        {"name": "AWS_REGION", "value": "1"},
        {"name": "AWS_SECRET_ACCESS_KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
    ]
    values = {
        "archive": {"url": url},
        "serviceAccount": {"annotations": role_annotation},
        "extraEnv": extra_env,
    }
    objects = render_chart(values | {"podAnnotations": {"team": "a"}}, version=version)
    assert get_container_env(objects)["PODGC_ARCHIVE"] == parse_address(url)
    assert get_container(objects)["env"][-2:] == extra_env
    assert get_settings_config_map(objects)["data"] == {
        "PODGC_DRY_RUN": "false",
        "PODGC_ARCHIVE": url,
    }
    assert (
        get_object_by_kind("ServiceAccount", objects)["metadata"]["annotations"].items()
        > role_annotation.items()
    )
    assert "fsGroup" not in get_pod_template(objects)["spec"]["securityContext"]
    _, spool_volume = get_mount_and_volume(objects, "/tmp")
    assert "emptyDir" in spool_volume
    assert get_pod_template(objects)["metadata"]["annotations"] == {
        "team": "a",
        "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": spool_volume["name"],
    }


@pytest.mark.parametrize(
    ("url", "directory", "context", "fs_group"),
    [
        ({}, "/archive", {}, 65532),
        ({"url": "/data/pods"}, "/data/pods", {"fsGroup": 7}, 7),
        ({"url": "/tmp/pods"}, "/tmp/pods", {}, 65532),
        ({"url": "file:///data"}, "/data", {"runAsGroup": None}, None),
    ],
)
def test_pvc_is_mounted_as_archive_directory_and_preserves_file_modes(
    url, directory, context, fs_group
):
    objects = render_chart({"archive": PVC_ARCHIVE_VALUES | url, "podSecurityContext": context})
    assert get_container_env(objects)["PODGC_ARCHIVE"] == directory
    mount, volume = get_mount_and_volume(objects, directory)
    assert not mount["readOnly"]
    assert volume["persistentVolumeClaim"] == {"claimName": PVC_ARCHIVE_VALUES["existingClaim"]}
    rendered = get_pod_template(objects)["spec"]["securityContext"]
    assert (rendered.get("fsGroup"), rendered["fsGroupChangePolicy"]) == (
        fs_group,
        "OnRootMismatch",
    )


def test_dry_run_gets_no_archive_permissions_and_read_only_mount():
    objects = render_chart(
        {"dryRun": True, "archive": PVC_ARCHIVE_VALUES, "policy": {"archive": {}}}
    )
    assert get_granted_permissions(objects) == get_granted_permissions(
        render_chart({"dryRun": True})
    )
    assert get_mount_and_volume(objects, get_container_env(objects)["PODGC_ARCHIVE"])[0]["readOnly"]


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [
        ("archive: {url: /archive}", "archive.existingClaim"),
        ("archive: {url: 's3://records', existingClaim: records}", "would not be used"),
        ("archive: {url: ''}", "url"),
        ("archive: {url: 's3:/records'}", "url"),
        ("archive: {url: 's3://key:password@records'}", "url"),
        ("archive: {url: /data/.., existingClaim: records}", "url"),
        ("archive: {existingClaim: }", "existingClaim"),
        ("policy: {archive: {}}", "policy.archive needs"),
        ("extraEnv: [{name: PODGC_DRY_RUN, value: 'false'}]", "PODGC_DRY_RUN"),
        ("extraEnv: [{name: podgc_dry_run, value: 'false'}]", "podgc_dry_run"),
        ("archive: {url: /tmp, existingClaim: records}", "already mounts /tmp"),
        ("archive: {url: 'file:///tmp/', existingClaim: records}", "already mounts /tmp"),
        ("archive: {url: /etc/podgc/policy.yaml, existingClaim: records}", "already mounts /etc"),
        ("extraEnv: [{name: AWS_REGION}]", "extraEnv"),
        ("serviceAccount: {annotations: {podgc/limits: '{}'}}", "podgc/limits"),
    ],
)
def test_helm_rejects_values_that_would_lose_records_or_override_settings(values, expected_text):
    assert expected_text in get_render_error(values)
