"""Object builders that only tests need. podgc.demo.objects builds pods and nodes."""

import uuid


def make_namespace(name, annotations=None):
    metadata = {"name": name, "uid": str(uuid.uuid4()), "annotations": dict(annotations or {})}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def add_owner(owner, dependent, *, controller=True):
    """Append an ownerReference for `owner` to `dependent`, and return `dependent`."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": controller}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    dependent["metadata"].setdefault("ownerReferences", []).append(reference)
    return dependent
