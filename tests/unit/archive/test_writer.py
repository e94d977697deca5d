"""Interim and final records."""

import asyncio

from tests.support.archive_records import write_record
from tests.support.planning import DAY, NOW, make_pod


async def test_pod_is_listed_once_and_final_record_is_not_overwritten(local_archive):
    running = make_pod("a", "Running")
    ended = make_pod("a", age=0) | {"metadata": running["metadata"]}
    await write_record(local_archive, running, at=NOW - DAY, is_final=False)

    assert await write_record(local_archive, ended) is True
    assert await write_record(local_archive, running) is False

    # In a thread, because the command starts its own event loop.
    history = await asyncio.to_thread(local_archive.get_history)
    assert [entry["name"] for entry in history] == ["a"]
    assert local_archive.find_files()["a"]["phase"] == "Succeeded"
