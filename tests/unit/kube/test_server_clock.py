import time
from email.utils import formatdate

import pytest

from podgc.kube.clock import ServerClock


@pytest.mark.parametrize(("server_offset", "expected"), [(-3600, -3600), (0, 0), (3600, 0)])
def test_clock_is_the_earlier_of_local_and_server_time(server_offset, expected):
    clock, before = ServerClock(), time.time()
    clock.observe(formatdate(before + server_offset, usegmt=True), time.monotonic())
    assert before + expected - 1 <= clock.now() <= time.time() + expected


def test_clock_reports_a_step_but_not_an_ordinary_response():
    steps = []
    clock = ServerClock(on_step=lambda: steps.append(server_offset))
    for server_offset in (-3600, -3600, 0, 0):
        sent_at = time.monotonic()
        clock.observe(formatdate(time.time() + server_offset, usegmt=True), sent_at)
    assert steps == [0]
