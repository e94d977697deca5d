"""Measures `podgc logs` and `podgc history`, with and without many older records."""

import json
import os
import subprocess
import time
import uuid
from itertools import chain

from benchmarks.archive.seeding import DirectoryWriter, RecordTemplate, upload_objects
from benchmarks.measure import PODGC_COMMAND, measure_command, print_result
from podgc.archive.format import RECORD_FILE, get_pod_prefix
from tests.support.planning import DAY


def _iter_pods(numbers, pods_per_day, now):
    """Yield (namespace, name, UID, end time), newest first. Half are in namespace `busy`."""
    for number in numbers:
        namespace = "busy" if number % 2 else f"team-{number // 2 % 10}"
        uid = str(uuid.UUID(int=number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128))
        yield namespace, f"pod-{number}", uid, now - number * DAY / pods_per_day


def _print_query_costs(archive, label):
    def measure_query(*arguments):
        command = *PODGC_COMMAND, *arguments, *archive.flags
        return "{:.2f} s, {:.0f} MB".format(
            *measure_command(*command, runs=3, env=archive.environment)
        )

    print_result(label, "")
    print_result("  logs", measure_query("logs", "busy/pod-1"))
    for namespace in ("team-1", "busy"):
        query = "history", "-n", namespace
        command = *PODGC_COMMAND, *query, "-o", "json", *archive.flags
        output = subprocess.check_output(command, env=os.environ | archive.environment)
        print_result(
            f"  history -n, a day of {len(json.loads(output)['pods']):,} pods",
            measure_query(*query),
        )


def measure_directory_queries(cluster):
    """To save disk space, an older record is an index entry and a symlink to a shared pod."""
    archive = cluster.create_directory_archive()
    template = RecordTemplate(cluster)
    now = time.time()
    writer, count, pods_per_day = DirectoryWriter(archive), 100_000, 10_000
    for pod in _iter_pods(range(count), pods_per_day, now):
        writer.write(template.iter_objects(*pod))
    os.sync()
    _print_query_costs(archive, f"A directory with {count:,} records")
    for pod in _iter_pods(range(count, 11 * count), pods_per_day, now):
        writer.write([template.make_index_entry(*pod)])
        writer.create_symlink(get_pod_prefix(*pod[:2]), "busy/pods/pod-1")
    os.sync()
    _print_query_costs(archive, f"With {10 * count:,} older records added")


def measure_s3_queries(cluster):
    """To save upload time, an older record has only an index entry and a record.json."""
    archive, template, now = cluster.create_s3_archive(), RecordTemplate(cluster), time.time()
    count = pods_per_day = 1000
    upload_objects(
        archive,
        chain.from_iterable(
            template.iter_objects(*p) for p in _iter_pods(range(count), pods_per_day, now)
        ),
    )
    _print_query_costs(archive, f"S3 with {count:,} records")
    older = (
        pair
        for p in _iter_pods(range(count, 11 * count), pods_per_day, now)
        for pair in template.iter_objects(*p)
    )
    upload_objects(
        archive, (pair for pair in older if "/days/" in pair[0] or pair[0].endswith(RECORD_FILE))
    )
    _print_query_costs(archive, f"With {10 * count:,} older records added")
