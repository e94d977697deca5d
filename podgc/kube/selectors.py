"""Kubernetes label selectors, with the API server's syntax and semantics."""

import re
from collections.abc import Mapping

from msgspec import Struct

from podgc.util.text import quote_value

MAX_SELECTOR_LENGTH = 4096

_TOKEN_CHARACTER = r"[^\s!=<>(),]"
_REQUIREMENT_PATTERN = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_TOKEN_CHARACTER}++)
      | (?P<key>{_TOKEN_CHARACTER}++)\s*+(?:
            (?P<operator>==|=|!=|<|>)\s*+(?P<value>{_TOKEN_CHARACTER}*+)
          | (?P<set_operator>in|notin)\s*+\((?P<values>[^()]*+)\)
        )?
    )\s*+(?:,(?!\Z)|\Z)""",
    re.VERBOSE | re.ASCII,
)
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_KEY_PATTERN = re.compile(rf"(?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_NAME}")
_VALUE_PATTERN = re.compile(f"(?:{_NAME})?")
_SET_OPERATORS = {"=": "in", "==": "in", "!=": "notin"}


class Requirement(Struct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches_value(self, value: str | None) -> bool:
        """Whether the label's `value`, which is None for an absent label, meets the requirement."""
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "present":
                return value is not None
            case "absent":
                return value is None
        if value is None or not _is_integer(value):
            return False
        bound = int(self.values[0])
        return int(value) > bound if self.operator == ">" else int(value) < bound


class Selector:
    """A label selector. An empty one is rejected: it usually comes from an unset shell variable."""

    def __init__(self, text: object) -> None:
        if not isinstance(text, str):
            raise ValueError('must be text in kubectl\'s -l syntax, like "app=web,!canary"')
        if not text.strip():
            raise ValueError("is empty, which would match every pod; leave it out to mean that")
        if len(text) > MAX_SELECTOR_LENGTH:
            raise ValueError(f"is longer than the limit of {MAX_SELECTOR_LENGTH} characters")
        self._text = text.strip()
        self.requirements = []
        offset = 0
        while offset < len(self._text):
            match = _REQUIREMENT_PATTERN.match(self._text, offset)
            if not match:
                raise ValueError(
                    f"cannot be read from {quote_value(self._text[offset:])}; "
                    'write a selector like "app=web,tier in (a,b),!canary"'
                )
            self.requirements.append(_parse_requirement(match))
            offset = match.end()
        self.keys = frozenset(requirement.key for requirement in self.requirements)

    def __str__(self) -> str:
        return self._text

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(r.matches_value(labels.get(r.key)) for r in self.requirements)


def _parse_requirement(match: re.Match[str]) -> Requirement:
    key = match["absent"] or match["key"]
    if not _KEY_PATTERN.fullmatch(key):
        raise ValueError(f"has {quote_value(key)}, which is not a valid label key")
    if match["set_operator"]:
        # Like the API server's parser, reject an even number of trailing commas.
        commas = "".join(match["values"].split())
        if commas.endswith(",") and (len(commas) - len(commas.rstrip(","))) % 2 == 0:
            raise ValueError(f"has stray commas at the end of {quote_value(match['values'])}")
        operator, values = match["set_operator"], [v.strip() for v in match["values"].split(",")]
    elif match["operator"]:
        operator = _SET_OPERATORS.get(match["operator"], match["operator"])
        values = [match["value"]]
    else:
        return Requirement(key, "absent" if match["absent"] else "present")
    for value in values:
        if not _VALUE_PATTERN.fullmatch(value):
            raise ValueError(f"has {quote_value(value)}, which is not a valid label value")
        if operator in "<>" and not _is_integer(value):
            raise ValueError(f"has {quote_value(value)} after {operator}, which needs an integer")
    return Requirement(key, operator, tuple(values))


def _is_integer(value: str) -> bool:
    return re.fullmatch("[0-9]{1,63}", value) is not None and int(value) < 2**63
