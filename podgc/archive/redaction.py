"""Removes the fields that may contain secrets from a pod, before the pod is archived."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec

from podgc.pods.termination import REDACTION_PLACEHOLDER, START_ERROR_REASONS

# Removed at any depth of the spec, so that future kinds of probes and hooks are covered too.
_SECRET_KEYS = frozenset({
    "command", "args", "httpHeaders",
    # Free-form parameters of volume drivers.
    "options", "volumeAttributes", "repository",
})  # fmt: skip
# (parent key, key) pairs, for keys that are removed only under a specific parent.
_SECRET_KEY_PAIRS = frozenset({("env", "value"), ("httpGet", "path")})
# Maps with user-defined keys. A label named `command`, for example, is not removed.
_USER_KEYED_MAPS = frozenset({"labels", "matchLabels", "nodeSelector"})
# Identifies an annotation with a copy of the manifest, including `env`, such as the one that
# `kubectl apply` writes.
_MANIFEST_MARKER = '"containers"'
# Escape sequences are separate matches, so that `\nsecret` yields `secret` and not `nsecret`.
_WORD = re.compile(r"\\[nrt]|%[0-9A-F]{2}|\w+")
_MIN_SECRET_WORD_LENGTH = 4


class RedactedPod:
    """Decodes the pod JSON `data` into `pod`, without commands, env values and the like.

    Annotation values are replaced unless the key starts with `podgc/` or matches
    `stored_annotations`.
    """

    def __init__(self, data: bytes, stored_annotations: re.Pattern[str]) -> None:
        self._stored_annotations = stored_annotations
        self._removed_values: list[object] = []
        self.pod: dict[str, Any] = {"apiVersion": "v1", "kind": "Pod", **msgspec.json.decode(data)}
        self.pod["metadata"].pop("managedFields", None)
        self._remove_secrets(self.pod["metadata"], "metadata")
        self._remove_secrets(self.pod.get("spec"), "spec")
        self._redact_status(self.pod.get("status"))

    def redact_message(self, message: str) -> str:
        """Redact the words of removed values in `message`, which may quote a command or URL."""
        secret_words, text_end = self._secret_words, len(message.removesuffix("..."))

        def redact_word(match: re.Match[str]) -> str:
            word = match[0]
            # Truncation, by the kubelet or by podgc, can leave a prefix of a secret at the end.
            may_be_prefix = match.end() == text_end and len(word) >= _MIN_SECRET_WORD_LENGTH
            is_prefix = may_be_prefix and any(secret.startswith(word) for secret in secret_words)
            return REDACTION_PLACEHOLDER if is_prefix or word in secret_words else word

        return _WORD.sub(redact_word, message)

    @cached_property
    def _secret_words(self) -> set[str]:
        # A removed annotation can contain the entire manifest, so exclude the words that also occur
        # in the stored metadata and spec.
        stored_words = set(_iter_words([self.pod["metadata"], self.pod.get("spec")]))
        return {
            word
            for word in _iter_words(self._removed_values)
            if len(word) >= _MIN_SECRET_WORD_LENGTH
        } - stored_words

    def _remove_secrets(self, value: object, parent: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._remove_secrets(item, parent)
        elif isinstance(value, dict) and parent == "annotations":
            for key in value:
                is_stored = key.startswith("podgc/") or self._stored_annotations.match(key)
                if not is_stored or _MANIFEST_MARKER in value[key]:
                    self._removed_values.append(value[key])
                    value[key] = REDACTION_PLACEHOLDER
        elif isinstance(value, dict) and parent not in _USER_KEYED_MAPS:
            for key in list(value):
                if key in _SECRET_KEYS or (parent, key) in _SECRET_KEY_PAIRS:
                    self._removed_values.append(value.pop(key))
                else:
                    self._remove_secrets(value[key], key)

    def _redact_status(self, value: object, parent: str = "") -> None:
        if isinstance(value, list):
            for item in value:
                self._redact_status(item)
        elif isinstance(value, dict):
            may_quote_spec = parent == "waiting" or value.get("reason") in START_ERROR_REASONS
            if may_quote_spec and value.get("message"):
                value["message"] = self.redact_message(value["message"])
            for key, child in value.items():
                self._redact_status(child, key)


def _iter_words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from _WORD.findall(value)
    elif isinstance(value, dict):
        yield from _iter_words([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _iter_words(item)
