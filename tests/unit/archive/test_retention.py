"""Removal of records by `archive.keep`."""

from pathlib import Path

from podgc.archive.recorder import build_record
from podgc.archive.retention import remove_expired_records
from podgc.archive.store import Store
from podgc.archive.writer import ArchiveWriter
from tests.support.archive_records import write_record
from tests.support.planning import DAY, NOW, convert_object, make_pod


async def test_keep_removes_only_expired_records(local_archive):
    old = {"age": 10 * DAY, "owner": "Job/.."}
    pods = {name: make_pod(name, **old) for name in ("old", "annotated", "alive", "newer", "late")}
    for name, item in pods.items():
        await write_record(local_archive, item, at=NOW if name == "late" else NOW - 10 * DAY)
    await write_record(local_archive, make_pod("recent"))
    root, uid = Path(local_archive.address), pods["annotated"]["metadata"]["uid"]
    next(root.glob("default/pods/newer/*/record.json")).write_text('{"version": 2}')
    foreign_keys = [
        f"default/pods/annotated/{uid}/notes.log.gz",
        "default/days/20200101/20200101T000000Z_a_b",
        "default/pods/b/a/record.json",
        "default/notes.txt",
        "README",
    ]
    for key in foreign_keys:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_text("{}")
    before, existing_uid = local_archive.list_files(), pods["alive"]["metadata"]["uid"]

    removed = await remove_expired_records(
        Store(local_archive.address), None, NOW - DAY, lambda uid: uid != existing_uid
    )

    removed_keys = before.keys() - local_archive.list_files().keys()
    assert (removed, len(removed_keys)) == (2, 8)
    assert all(uid in key or pods["old"]["metadata"]["uid"] in key for key in removed_keys)
    assert removed_keys.isdisjoint(foreign_keys)


async def test_keep_removes_log_left_by_failed_attempt(local_archive):
    item = make_pod("a", age=10 * DAY)
    await write_record(local_archive, item, at=NOW - 10 * DAY)
    next(Path(local_archive.address).rglob("record.json")).unlink()
    without_logs = build_record(convert_object(item), None, None, [], [], None, NOW - 10 * DAY)
    await ArchiveWriter(Store(local_archive.address)).put_record(
        without_logs, {}, None, is_final=True
    )

    await remove_expired_records(Store(local_archive.address), None, NOW - DAY, lambda _: True)

    assert local_archive.list_files() == {}
