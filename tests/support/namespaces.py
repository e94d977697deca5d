"""Sets `podgc/*` annotations on Namespaces."""


def annotate_namespace(cluster, name, **annotations):
    values = {f"podgc/{key.replace('_', '-')}": value for key, value in annotations.items()}
    cluster.admin.request(
        "PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"annotations": values}}
    )
