"""The brake on `archive.keep` and on a removed archive, with a real Lease."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import LAST_LIVE, STATUS
from tests.support.archive import Archive, write_policy
from tests.support.archive_records import write_record
from tests.support.installation import (
    create_lease,
    get_approval_hash,
    get_lease_annotations,
    run_cli_on_cluster,
    wait_for_state,
)

DAY = 86400
# The Lease annotations that podgc 0.2.0 writes for the policy of `start_leader(keep="7d")`.
VERSION_0_2_0_ANNOTATIONS = {
    "podgc/last-live": "c72bac01",
    "podgc/status": '{"leader":"old_1","version":"0.2.0","state":"live","scope":"all namespaces",'
    '"hash":"c72bac01","backlog":0,"readsNodes":true}',
}


@pytest.fixture(autouse=True)
def create_lease_namespace(cluster):
    cluster.admin.ensure_namespaces(["podgc"])


def seed_records(archive, prefix, record_count, age):
    stored_at = time.time() - age
    items = [make_pod(f"{prefix}-{index}", now=stored_at, age=0) for index in range(record_count)]
    for item in items:
        asyncio.run(write_record(archive, item, at=stored_at))
    return items


def start_leader(cluster, keep, *flags):
    section = f", archive: {{keep: {keep}}}" if keep else ""
    policy = write_policy(cluster.directory, f"{{brake: 3, ttl: {{failed: 7m}}{section}}}")
    leader = cluster.start_controller(
        "--leader-elect", "--lease-namespace=podgc", *policy, *flags
    ).wait_until_ready()
    wait_until(lambda: leader.get_logs("leading"))
    return leader


def run_until_live(cluster, keep, *flags):
    leader = start_leader(cluster, keep, *flags)
    wait_until(lambda: get_lease_annotations(cluster).get(LAST_LIVE) == get_approval_hash(leader))
    assert leader.stop() == 0
    assert not [line for line in leader.get_logs() if "brake" in line["event"]]
    return get_approval_hash(leader)


def wait_for_expired_records(cluster, leader, expected):
    wait_for_state(cluster, leader, "braked")
    wait_until(
        lambda: json.loads(get_lease_annotations(cluster)[STATUS])["expiredRecords"] == expected
    )


def approve_settings(cluster, leader):
    assert run_cli_on_cluster(cluster, "approve", get_approval_hash(leader)).exit_code == 0


def test_shortened_keep_waits_for_approval_through_a_restart(cluster, local_archive):
    seed_records(local_archive, "old", 5, DAY)
    run_until_live(cluster, "7d", *local_archive.flags)

    for _ in range(2):
        leader = start_leader(cluster, "7m", *local_archive.flags)
        wait_for_expired_records(cluster, leader, 5)
        assert leader.stop() == 0
    leader = start_leader(cluster, "7m", *local_archive.flags)
    assert len(local_archive.find_files()) == 5

    approve_settings(cluster, leader)
    assert wait_until(lambda: leader.get_logs("old records removed"))[0]["records"] == 5
    assert local_archive.list_files() == {}


def test_first_install_counts_records_that_expire_minutes_later(cluster, kubelet, local_archive):
    seed_records(local_archive, "recent", 2, 0)
    cluster.seed_objects(*seed_records(local_archive, "pod-exists", 2, DAY))
    cluster.seed_objects(make_pod("due", "Failed"), make_pod("due-soon", "Failed", age=0))

    leader = start_leader(cluster, "7m", *local_archive.flags)

    wait_for_expired_records(cluster, leader, 4)
    assert {"due", "due-soon"} <= cluster.list_pod_names()
    assert LAST_LIVE not in get_lease_annotations(cluster)


def test_new_keep_within_the_limit_needs_no_approval(cluster, local_archive):
    seed_records(local_archive, "old", 3, 8 * DAY)
    seed_records(local_archive, "recent", 5, DAY)

    leader = start_leader(cluster, "7d", *local_archive.flags)

    assert wait_until(lambda: leader.get_logs("old records removed"))[0]["records"] == 3
    assert len(local_archive.find_files()) == 5


def test_upgrade_from_0_2_0_is_not_braked_but_a_new_address_is(cluster, local_archive, tmp_path):
    other_archive = Archive(str(tmp_path / "other"))
    for archive in (local_archive, other_archive):
        seed_records(archive, "old", 5, 8 * DAY)
    create_lease(cluster, "", VERSION_0_2_0_ANNOTATIONS)

    upgraded = start_leader(cluster, "7d", *local_archive.flags)
    assert wait_until(lambda: upgraded.get_logs("old records removed"))[0]["records"] == 5
    assert upgraded.stop() == 0
    assert not [line for line in upgraded.get_logs() if "brake" in line["event"]]

    leader = start_leader(cluster, "7d", *other_archive.flags, "--approved-policy=c72bac01")
    wait_for_expired_records(cluster, leader, 5)
    assert len(other_archive.find_files()) == 5


def test_removed_archive_is_braked_despite_approved_policy_flag(cluster, local_archive):
    approval_hash = run_until_live(cluster, None, *local_archive.flags)
    cluster.seed_objects(make_pod("failed", "Failed"))

    leader = start_leader(cluster, None, "--approved-policy", approval_hash)

    wait_for_state(cluster, leader, "braked")
    assert (get_approval_hash(leader), len(cluster.list_pod_names())) == (approval_hash, 1)
    assert "The archive was removed" in cluster.run_podgc("status").stdout
    sweep = cluster.run_podgc("sweep", "-A", "--yes", "--ttl-failed=1m")
    assert (sweep.returncode, cluster.list_pod_names()) == (1, {"failed"})
    assert "without a record" in sweep.stderr
    approve_settings(cluster, leader)
    cluster.wait_for_pods(set())


def test_nothing_is_removed_until_the_records_can_be_counted(cluster, local_archive):
    first, *_ = seed_records(local_archive, "old", 3, DAY)
    record_file = next(
        Path(local_archive.address).glob(f"**/{first['metadata']['uid']}/record.json")
    )
    content = record_file.read_bytes()
    # A symlink loop makes every read fail, even for root.
    record_file.unlink()
    record_file.symlink_to(record_file.name)

    leader = start_leader(cluster, "7m", *local_archive.flags)

    wait_until(lambda: leader.get_logs("old records not counted"))
    wait_for_expired_records(cluster, leader, None)
    record_file.with_suffix(".new").write_bytes(content)
    record_file.with_suffix(".new").replace(record_file)
    assert wait_until(lambda: leader.get_logs("old records removed"))[0]["records"] == 3
