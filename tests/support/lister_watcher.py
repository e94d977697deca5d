"""Reads the test API server in-process, through a ListerWatcher or as raw bytes."""

from contextlib import asynccontextmanager

import urllib3

from podgc.kube import protobuf, types
from podgc.kube.auth.kubeconfig import load_client_config
from podgc.kube.client import Reader
from podgc.kube.clock import ServerClock
from podgc.kube.lister_watcher import ListerWatcher
from podgc.kube.transport import Transport

PATHS = {types.Pod: "/api/v1/pods", types.Node: "/api/v1/nodes", types.Event: "/api/v1/events"}


@asynccontextmanager
async def open_lister_watcher(kubeconfig, kind=types.Pod, path=None):
    async with Transport(load_client_config(str(kubeconfig), None), ServerClock()) as transport:
        yield ListerWatcher(Reader(transport), kind, path or PATHS[kind])


class RecordingStore:
    """A Sink that records every object that is put, and the name of every one that is dropped."""

    def __init__(self):
        self.items, self.dropped = [], []

    def put(self, item, _total=None):
        self.items.append(item)

    def get_key(self, identity):
        return identity.name

    def drop(self, key):
        self.dropped.append(key)

    @property
    def names(self):
        return [item.metadata.name for item in self.items]

    async def list(self, lister_watcher):
        return await lister_watcher.list_all(self.put, self.items.clear)

    async def watch(self, lister_watcher, version, count):
        """Watch from `version` until `count` objects have been put or dropped."""
        async with lister_watcher.watch(version, 30, self) as events:
            async for _ in events:
                if len(self.items) + len(self.dropped) == count:
                    await events.aclose()
                    return
        raise AssertionError("the watch ended early")


def get_response_body(plane, path, accept=protobuf.MEDIA_TYPE, url=None):
    headers = {"Authorization": f"Bearer {plane.tokens['admin']}", "Accept": accept}
    with urllib3.connection_from_url(
        url or plane.url, ca_certs=str(plane.ca_file), retries=False
    ) as pool:
        return pool.request("GET", path, headers=headers).data
