"""Seeds an archive with copies of one real record, faster than a cluster could fill it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import PODGC_COMMAND, measure_command
from podgc.archive.format import RECORD_FILE, IndexKey, PodKey, format_key_time
from podgc.util.time import format_time

# ext4 allows 65,000 hard links per file.
_MAX_HARD_LINKS = 60_000


class RecordTemplate:
    """The archive objects of one pod that `podgc sweep` archived and deleted."""

    def __init__(self, cluster):
        archive = cluster.create_directory_archive()
        cluster.finish_pods(cluster.start_pods(1), age=600)
        kubeconfig_flags = "--kubeconfig", cluster.plane.write_kubeconfig()
        sweep = "sweep", "-A", "--yes", "--ttl-succeeded=1m", *kubeconfig_flags, *archive.flags
        measure_command(*PODGC_COMMAND, *sweep)
        files = archive.list_files()
        self._files = {key.split("/")[-1]: data for key, data in files.items() if "/pods/" in key}
        self._record = json.loads(self._files[RECORD_FILE])
        (self._entry,) = (data for key, data in files.items() if "/days/" in key)
        cluster.clear()

    def make_index_entry(self, namespace, name, uid, ended_at):
        key_time = format_key_time(format_time(ended_at))
        return IndexKey(key_time, PodKey(namespace, name, uid)).day_key, self._entry

    def iter_objects(self, namespace, name, uid, ended_at):
        """Yield the (key, data) pairs of a copy of the record for the given pod."""
        pod_key, timestamp = PodKey(namespace, name, uid), format_time(ended_at)
        index_key, record = IndexKey(format_key_time(timestamp), pod_key), self._files[RECORD_FILE]
        replacements = {
            "namespace": namespace,
            "name": name,
            "uid": uid,
            "endedAt": timestamp,
            "storedAt": timestamp,
        }
        for key, value in replacements.items():
            record = record.replace(self._record[key].encode(), value.encode())
        yield self.make_index_entry(namespace, name, uid, ended_at)
        yield index_key.get_job_key(json.loads(self._entry)["job"]), b""
        for file, data in (self._files | {RECORD_FILE: record}).items():
            yield pod_key.get_file_key(file), data


class DirectoryWriter:
    """Writes objects into a directory archive. Files with equal content are hard-linked."""

    def __init__(self, archive):
        self._root, self._directories, self._links = archive.address, set(), {}

    def write(self, pairs):
        for key, data in pairs:
            path = self._make_parent_directory(key)
            if key.endswith(RECORD_FILE) or not self._try_hard_link(path, data):
                Path(path).write_bytes(data)

    def create_symlink(self, key, target):
        """Create `key` as a symbolic link to the directory `target`."""
        if not self._try_hard_link(path := self._make_parent_directory(key), target):
            Path(path).symlink_to(f"{self._root}/{target}")

    def _try_hard_link(self, path, content):
        """Hard-link `path` to an earlier file with `content`.

        Return False if there is none to link to. The caller must then create `path`.
        """
        first_path, count = self._links.get(content, (None, _MAX_HARD_LINKS))
        if count == _MAX_HARD_LINKS:
            self._links[content] = path, 1
            return False
        os.link(first_path, path, follow_symlinks=False)
        self._links[content] = first_path, count + 1
        return True

    def _make_parent_directory(self, key):
        path = f"{self._root}/{key}"
        if (parent := path.rpartition("/")[0]) not in self._directories:
            Path(parent).mkdir(parents=True, exist_ok=True)
            self._directories.add(parent)
        return path


def upload_objects(archive, pairs):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda pair: archive.objects.put(*pair), pairs))
