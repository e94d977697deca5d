"""`python mutant.py MUTATION[,MUTATION...] ARGS...` runs podgc without the named safeguards."""

import sys
from unittest import mock

from podgc.archive.archiver import Archiver
from podgc.archive.log_capture import LogCapture
from podgc.cli.main import main
from podgc.controller import write_gate
from podgc.controller.executor import Executor
from podgc.controller.live_checks import LiveChecks, NodeCheck
from podgc.kube.client import GuardedBody
from podgc.kube.informer import Informer
from podgc.model import Pod
from podgc.planning import stuck
from podgc.planning.decisions import Action
from podgc.planning.guards import Guards
from podgc.planning.index import ClusterIndex, OwnerIndex
from podgc.planning.resolved_policy import Protection, ResolvedPolicy


def replace_attribute(target, name, value):
    """Raise AttributeError if `target` has no attribute `name`, as after a rename in podgc."""
    mock.patch.object(target, name, value).start()


def remove_preconditions():
    encode = GuardedBody.__init__

    def encode_without_preconditions(self, content, *args, **options):
        content.pop("preconditions", None)
        if options.get("is_patch"):
            content.pop("metadata", None)
        encode(self, content, *args, **options)

    replace_attribute(GuardedBody, "__init__", encode_without_preconditions)


def skip_live_node_check():
    async def confirm_any_node(*_):
        return True

    replace_attribute(NodeCheck, "is_valid", confirm_any_node)


def skip_cache_freshness_check():
    async def confirm(_):
        return True

    replace_attribute(Informer, "_confirm", confirm)


def ignore_siblings():
    replace_attribute(Guards, "get_ready_time", lambda _, entry: entry.ready_at)
    replace_attribute(write_gate, "has_unfinished_sibling", lambda *_: False)


def ignore_dependents():
    replace_attribute(OwnerIndex, "iter_dependents", lambda *_: iter(()))


def ignore_status_writes():
    replace_attribute(Pod, "result_visible_at", property(lambda pod: pod.finished_at))


def ignore_namespace_keep():
    protection = ResolvedPolicy.get_protection

    def get_protection_without_namespaces(self, pod, namespace_settings):
        found = protection(self, pod, namespace_settings)
        return None if found is Protection.NAMESPACE_KEEP else found

    replace_attribute(ResolvedPolicy, "get_protection", get_protection_without_namespaces)


def skip_namespace_freshness_check():
    replace_attribute(write_gate.WriteGate, "_is_namespace_fresh", lambda *_: True)


def skip_owner_trust_check():
    replace_attribute(ResolvedPolicy, "is_owner_trusted", lambda *_: True)


def make_headroom_for_unknown_namespaces():
    replace_attribute(Protection, "needs_headroom", property(lambda _: True))


def make_headroom_for_mirror_pods():
    index = ClusterIndex._index_pod

    def index_with_mirror_pods(self, pod):
        index(self, pod)
        if pod.termination and pod.metadata.is_mirror:
            self.headroom_uids.add(pod.uid)

    replace_attribute(ClusterIndex, "_index_pod", index_with_mirror_pods)


def skip_archive_wait():
    replace_attribute(Archiver, "allows_deletion", lambda *_: True)


def skip_lost_record_count():
    replace_attribute(Archiver, "_count_as_lost", lambda *_: None)


def skip_log_identity_check():
    async def get_no_error(_):
        return None

    replace_attribute(LogCapture, "_verify_pod_uid", get_no_error)


def skip_job_existence_check():
    async def is_job_gone(*_):
        return True

    replace_attribute(LiveChecks, "_is_job_gone", is_job_gone)


def skip_job_tracking_wait():
    replace_attribute(stuck, "_select_sidecar_action", lambda *_, **__: Action.DELETE_GRACEFULLY)


def force_every_delete():
    delete = Executor._delete
    replace_attribute(
        Executor, "_delete", lambda self, attempt, permitted, **_: delete(self, attempt, permitted)
    )


if __name__ == "__main__":
    for mutation in filter(None, sys.argv[1].split(",")):
        globals()[mutation]()
    main(sys.argv[2:], prog_name="podgc")
