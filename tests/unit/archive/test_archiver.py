import weakref

from podgc.archive.archiver import Backlog, Priority


class PodStub:
    def __init__(self, uid, namespace):
        self.uid, self.namespace = uid, namespace


async def test_backlog_of_a_standby_does_not_retain_removed_pods():
    backlog, live_pods = Backlog(), weakref.WeakSet()
    waiting = backlog.add(PodStub("waiting", "quiet"))
    backlog.enqueue(waiting, Priority.FRESH)

    for number in range(20_000):
        live_pods.add(pod := PodStub(str(number), f"ci-{number // 10}"))
        backlog.enqueue(entry := backlog.add(pod), Priority.FRESH)
        backlog.remove(entry)

    assert len(live_pods) <= 1
    assert list(iter(backlog.queue.pop, None)) == [waiting]
