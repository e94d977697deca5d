"""Peak memory for the largest frame, read from /proc because tracemalloc misses protobuf's."""

import subprocess
import sys

import pytest

READ_FRAME_SCRIPT = """
import re, sys
from podgc.kube import framing, protobuf, types
from tests.support.random_objects import encode_varint

def wrap(number, content):
    return bytes([number << 3 | 2]) + encode_varint(len(content)) + content

def get_peak_kib():
    return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])

protobuf.get_decoder(types.Pod)
before, size = get_peak_kib(), framing.MAX_MESSAGE_BYTES - 100
pod = {
    "text": lambda: wrap(3, wrap(3, b"x" * size)),
    "empty messages": lambda: wrap(3, wrap(8, b"") * (size // 2)),
}[sys.argv[1]]()
body = wrap(1, b"ADDED") + wrap(2, wrap(1, protobuf.MAGIC + wrap(2, pod)))
body, frames, pod = len(body).to_bytes(4) + body, framing.FrameSplitter(), None
[frame] = [f for at in range(0, len(body), 2**18) for f in frames.feed(body[at : at + 2**18])]
del body
protobuf.decode_object(protobuf.decode_event(frame)[1], types.Pod)
print((get_peak_kib() - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("content", "max_mib"), [("text", 128), ("empty messages", 768)])
def test_largest_frame_is_decoded_within_memory_limit(request, content, max_mib):
    command = [sys.executable, "-c", READ_FRAME_SCRIPT, content]

    used_mib = subprocess.check_output(command, cwd=request.config.rootpath)

    assert int(used_mib) <= max_mib
