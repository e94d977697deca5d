"""A fake kubelet for all nodes. Like a real one, it resolves the pod by name when it responds."""

import contextlib
import math
import threading
import time
from collections import defaultdict

import urllib3

from podgc.demo.control_plane import LogServer
from podgc.demo.objects import make_pod
from tests.support.control_plane import AdminError


def make_log(uid):
    return "".join(f"line {number} of {uid}\n" for number in range(20)).encode()


def block_until_removed(fault_removed):
    fault_removed.wait()


class FakeKubelet(LogServer):
    def __init__(self, plane):
        super().__init__(plane, self._handle_request)
        self._admin, self._fault = plane.admin, None
        # By pod key: the (start, end) of each log request that a fault delayed or failed.
        self.failure_spans = defaultdict(list)
        status = self.make_node()["status"]
        self.node_status = {key: status[key] for key in ("addresses", "daemonEndpoints")}

    @contextlib.contextmanager
    def inject(self, fault):
        """Call `fault(fault_removed)` for each log request during the block.

        `fault` may wait for that event. It returns (HTTP status, text), or None to serve the log.
        """
        fault_removed = threading.Event()
        self._fault = lambda: fault(fault_removed)
        try:
            yield
        finally:
            self._fault = None
            fault_removed.set()

    def _handle_request(self, request):
        if fault := self._fault:
            span = [time.time(), math.inf]
            self.failure_spans[f"{request.namespace}/{request.pod}"].append(span)
            response, span[1] = fault(), time.time()
            if response:
                return response
        try:
            live_pod = self._admin.get(make_pod(request.pod, namespace=request.namespace))
        except AdminError, urllib3.exceptions.HTTPError:
            return 404, f'pod "{request.pod}" does not exist'
        return make_log(live_pod["metadata"]["uid"])
