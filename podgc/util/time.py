"""Parses and formats timestamps (Unix time) and durations (seconds)."""

import math
import re
from datetime import datetime, timedelta
from functools import lru_cache

from podgc.util.text import quote_value
from podgc.util.varint import read_varint

NEVER = math.inf
# The last second that RFC 3339 can represent. An invalid timestamp parses to this value, so that
# the affected pod is retained and the rest of its list is still readable.
MAX_TIMESTAMP = 253402300799.0

_EPOCH = datetime(1970, 1, 1)
_END_OF_1970 = 365 * 86400
_SECONDS_TAG = 1 << 3
_UNIT_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_TERM_PATTERN = r"([0-9]+(?:\.[0-9]+)?) *(ms|[wdhms]) *"
DURATION_PATTERN = f"0|(?:{_DURATION_TERM_PATTERN})+"
_MAX_DURATION_LENGTH = 64


# A pod's timestamps repeat. The cache saves 1.7 us of the 35 us to convert a finished pod.
@lru_cache(256)
def parse_time(text: str | bytes | None) -> float:
    """Parse an RFC 3339 string or an encoded protobuf Time to Unix time.

    Return 0 for null, and for 1970 or earlier, which container runtimes report for "unknown".
    """
    if not text:
        return 0.0
    if isinstance(text, bytes):
        # Field 1 is the seconds. A negative value decodes to 2**63 or more.
        seconds = read_varint(text, 1)[0] if len(text) > 1 and text[0] == _SECONDS_TAG else 0
        return min(float(seconds), MAX_TIMESTAMP) if _END_OF_1970 <= seconds < 2**63 else 0.0
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return 0.0 if text.startswith(("0000-", "-")) else MAX_TIMESTAMP
    if parsed.year <= _EPOCH.year:
        return 0.0
    return parsed.timestamp() if parsed.tzinfo else MAX_TIMESTAMP


def format_time(seconds: float, timespec: str = "seconds") -> str:
    return (_EPOCH + timedelta(0, min(seconds, MAX_TIMESTAMP))).isoformat("T", timespec) + "Z"


def parse_duration(value: object) -> float:
    """Return the seconds in a duration such as 1h30m, or raise ValueError."""
    text = str(value).strip()
    if "M" in text.replace("MS", ""):
        raise ValueError(f"{quote_value(value)}: M could be minutes or months; write 30m or 30d")
    if len(text) > _MAX_DURATION_LENGTH or not re.fullmatch(DURATION_PATTERN, text.lower()):
        problem = "needs a unit" if re.fullmatch(r"[0-9.]+", text) else "is not a duration"
        raise ValueError(
            f"{quote_value(value)} {problem}; write one like 90s, 1h30m, 1.5h, 7d, 2w or 0"
        )
    return math.fsum(
        float(n) * _UNIT_SECONDS[unit]
        for n, unit in re.findall(_DURATION_TERM_PATTERN, text.lower())
    )


def parse_ttl(value: object) -> float:
    """Return the seconds in a duration, or NEVER for `never`."""
    return NEVER if str(value).strip().lower() == "never" else parse_duration(value)


def format_duration(seconds: float) -> str:
    """Format `seconds` to the millisecond, such as 1h30m, in the syntax of `parse_ttl`."""
    if seconds == NEVER:
        return "never"
    milliseconds, text = round(seconds * 1000), ""
    for unit in ("d", "h", "m", "s", "ms"):
        count, milliseconds = divmod(milliseconds, round(_UNIT_SECONDS[unit] * 1000))
        if count:
            text += f"{count}{unit}"
    return text or "0"


def format_age(seconds: float) -> str:
    """Format `seconds` rounded down to one unit, similar to kubectl's AGE column."""
    for unit in "dhm":
        if seconds >= 2 * _UNIT_SECONDS[unit]:
            return f"{int(seconds // _UNIT_SECONDS[unit])}{unit}"
    return f"{int(max(seconds, 0))}s"
