"""kubernetes-asyncio's kubeconfig merger, corrected where it differs from kubectl."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
lazy from kubernetes_asyncio.config.kube_config import ConfigNode, KubeConfigMerger

from podgc.kube.auth.kubeconfig import ENTRY_KINDS, KubeconfigFile


def _import_with_lazy_dependencies(module_name: str) -> None:
    """Import `module_name`, and defer each import that it contains until its first use."""
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        importlib.import_module(module_name)
    finally:
        sys.set_lazy_imports(mode)


# A plain import loads hundreds of generated API classes that podgc does not use.
_import_with_lazy_dependencies("kubernetes_asyncio.config.kube_config")


class MergedKubeconfig(KubeConfigMerger):
    """Merges files that are already validated, because the library's errors can contain tokens."""

    def __init__(self, files: Mapping[Path, KubeconfigFile]) -> None:
        # The base constructor is not called: it would split each path at every colon.
        self.config_merged: ConfigNode = ConfigNode("kubeconfig", {k: [] for k in ENTRY_KINDS})
        self.current_context: str | None = None
        for path, file in files.items():
            # kubectl takes current-context from the first file; the library, from the last.
            self.current_context = self.current_context or file.current_context
            for kind in ENTRY_KINDS:
                self._merge(kind, map(msgspec.structs.asdict, file.get_entries(kind)), path)

    def find_entry(self, kind: str, name: str) -> tuple[Path, dict[str, Any]] | None:
        """Return the source file and the fields of the cluster, context or user called `name`."""
        node = self.config_merged[kind].get_with_name(name, safe=True)
        return (Path(node.path or ""), node.safe_get(kind) or {}) if node else None
