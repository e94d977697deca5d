"""Parses a policy file. Each error names the line, the key and the allowed values."""

import re
from collections.abc import Callable
from typing import Any
lazy import difflib

import msgspec

from podgc.errors import InputError
from podgc.kube.selectors import MAX_SELECTOR_LENGTH, Selector
from podgc.model import Outcome
from podgc.policy.schema import SIZE_PATTERN, Duration, NamespacePattern, Policy, Size, Ttl
from podgc.util.text import quote_value
from podgc.util.time import DURATION_PATTERN
from podgc.util.yaml import find_line_number, read_yaml

MAX_POLICY_BYTES = 2**20

_PARSERS: dict[type, Callable[[object], object]] = {
    Duration: Duration.parse,
    Ttl: Ttl.parse,
    Size: Size.parse,
    NamespacePattern: NamespacePattern.parse,
    Selector: Selector,
}
_SCHEMAS: dict[type, dict[str, Any]] = {
    Duration: {"anyOf": [{"type": "string", "pattern": f"^({DURATION_PATTERN})$"}, {"const": 0}]},
    Ttl: {"anyOf": [{"type": "string", "pattern": f"^(never|{DURATION_PATTERN})$"}, {"const": 0}]},
    Size: {"anyOf": [{"type": "string", "pattern": f"^{SIZE_PATTERN}$"}, {"type": "integer"}]},
    NamespacePattern: {"type": "string", "pattern": "^[a-z0-9*?-]{1,63}$"},
    Selector: {"type": "string", "pattern": r"\S", "maxLength": MAX_SELECTOR_LENGTH},
}
_OUTCOMES = ", ".join(Outcome)
# Replaces msgspec's terms in a type error, in this order.
_REPLACEMENTS = {
    "Expected": "expected",
    "`str` matching regex": "one name,",
    "`int | object`": "an integer or a mapping",
    "`int`": "an integer",
    "`str`": "a string",
    "`array`": "a list",
    "`object`": "a mapping",
    "`bool`": "true or false",
}


def parse_policy(data: bytes, source: str) -> Policy:
    """Parse YAML or JSON `data`. Raise InputError with `source`, the file name, if invalid."""
    try:
        if len(data) > MAX_POLICY_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_POLICY_BYTES >> 20} MiB")
        documents = read_yaml(data)
        if not documents:
            raise ValueError("is empty; for the default policy, omit the file or write {}")
        if len(documents) > 1:
            raise ValueError("has several YAML documents; expected one")
        _reject_missing_values(documents[0], "")
        return msgspec.convert(documents[0], Policy, strict=False, dec_hook=_parse_custom_type)
    except msgspec.ValidationError as error:
        raise InputError(f"policy {source}: {_format_validation_error(str(error), data)}") from None
    except ValueError as error:
        raise InputError(f"policy {source}: {error}") from None


def build_json_schema() -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([Policy], schema_hook=_SCHEMAS.__getitem__)
    definitions["Match"]["minProperties"] = 1
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop("Policy"),
        "$defs": definitions,
    }


def _parse_custom_type(value_type: type, value: object) -> object:
    return _PARSERS[value_type](value)


def _reject_missing_values(value: object, path: str) -> None:
    """Raise ValueError for a null value, which usually comes from an unset template variable."""
    if value is None:
        raise ValueError(f"{path.lstrip('.')}: has no value; set one, or remove the key")
    if isinstance(value, str) and ":\N{NO-BREAK SPACE}" in value:
        # Text pasted from a web page. YAML parses the key and its value as a single string.
        raise ValueError(f"{quote_value(value)} has a no-break space (U+00A0) after its colon")
    if isinstance(value, dict):
        for key, child in value.items():
            _reject_missing_values(child, f"{path}.{key}")
    elif isinstance(value, list):
        for index, child in enumerate(value):
            _reject_missing_values(child, f"{path}[{index}]")


def _format_validation_error(message: str, data: bytes) -> str:
    """Rewrite msgspec's error `message` for the author of the policy file `data`.

    ValidationError has no structured fields, so pyproject.toml has an upper bound on msgspec.
    """
    problem, has_path, path = message.rpartition(" - at `$")
    problem, path = (problem, path.strip(".`")) if has_path else (message, "")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        allowed = _get_allowed_keys(path)
        suggestions = difflib.get_close_matches(unknown[1][:100].lower(), allowed, n=1)
        hint = f" (did you mean {suggestions[0]}?)" if suggestions else ""
        problem = f"unknown key {quote_value(unknown[1])}{hint}; allowed: {', '.join(allowed)}"
    elif problem.startswith("Expected"):
        for term, replacement in _REPLACEMENTS.items():
            problem = problem.replace(term, replacement)
    elif problem.startswith("Invalid enum value"):
        problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {_OUTCOMES}"
    problem = problem.replace("Object missing required field", "is missing the key")
    if not path:
        return problem
    line = find_line_number(data, path)
    return f"line {line}: {path}: {problem}" if line else f"{path}: {problem}"


def _get_allowed_keys(path: str) -> list[str]:
    """Return the keys of the section at `path`, such as `overrides[0].match`."""
    schema = section = build_json_schema()
    for key in re.findall(r"[A-Za-z]+", path):
        reference = re.search(r"#/\$defs/(\w+)", str(section["properties"][key]))
        section = schema["$defs"][reference[1]] if reference else section
    return list(section["properties"])
