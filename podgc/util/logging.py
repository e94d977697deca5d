"""Structured logging as JSON lines or plain text, with rate limiting of repeated warnings."""

import json
import logging
import time
from collections.abc import Callable, Hashable

from podgc.util.text import escape_control_characters, truncate
from podgc.util.time import format_time

_REPEAT_INTERVAL_SECONDS = 30
# Warnings with the same event and the same values of these fields are duplicates.
_DEDUPLICATION_FIELDS = ("resource", "rule", "code")

# This event is never rate-limited: its log line is the only remaining trace of the pod's record.
RECORD_LOST_EVENT = "record lost"

_logger = logging.getLogger("podgc")


class _StructuredLogger:
    """Logs an event name with keyword fields, through the standard `logging` module."""

    def info(self, event: str, **fields: object) -> None:
        self._emit(logging.INFO, event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._emit(logging.WARNING, event, fields)

    def _emit(self, level: int, event: str, fields: dict[str, object]) -> None:
        # Logger.log would apply the root level, WARNING, and inspect the stack for the caller.
        extra = {"fields": fields}
        _logger.handle(_logger.makeRecord(_logger.name, level, "", 0, event, (), None, extra=extra))


log = _StructuredLogger()


def configure_logs(log_format: str, write: Callable[[str], object]) -> None:
    """Pass each log line to `write`. This includes library warnings, without their tracebacks."""
    logging.basicConfig(
        handlers=[_LineHandler(log_format, write)], level=logging.WARNING, force=True
    )


class _LineHandler(logging.Handler):
    def __init__(self, log_format: str, write: Callable[[str], object]) -> None:
        super().__init__()
        self._render, self._write = json.dumps if log_format == "json" else _format_text_line, write
        # For each distinct warning: the end of its suppression, and the suppressed count.
        self._suppressions: dict[Hashable, tuple[float, int]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", None)
        line = (
            _convert_library_record(record) if fields is None else {**fields, "event": record.msg}
        )
        is_warning = record.levelno > logging.INFO
        if is_warning and line["event"] != RECORD_LOST_EVENT and not self._admit_warning(line):
            return
        line["level"] = "warning" if is_warning else "info"
        line["time"] = format_time(record.created, "microseconds")
        self._write(f"{self._render(line)}\n")

    def _admit_warning(self, line: dict[str, object]) -> bool:
        """Return False to suppress `line`. Otherwise, add the suppressed count as `repeats`."""
        key, now = (line["event"], *map(line.get, _DEDUPLICATION_FIELDS)), time.monotonic()
        suppressed_until, repeats = self._suppressions.get(key, (now, 0))
        if now < suppressed_until:
            self._suppressions[key] = suppressed_until, repeats + 1
            return False
        self._suppressions[key] = now + _REPEAT_INTERVAL_SECONDS, 0
        if repeats:
            line["repeats"] = repeats
        return True


def _convert_library_record(record: logging.LogRecord) -> dict[str, object]:
    cause = record.exc_info[0] if record.exc_info else None
    return {
        "library": record.name,
        "error": truncate(record.getMessage().partition("\n")[0], 200),
        "cause": cause and cause.__name__,
        "event": "library warning",
    }


def _format_text_line(line: dict[str, object]) -> str:
    head = f"{str(line.pop('time'))[:19]}Z {line.pop('level'):7} {line.pop('event')}"
    pairs = (
        f"{key}={_format_text_value(value)}" for key, value in line.items() if value is not None
    )
    return escape_control_characters(" ".join([head, *pairs]))


def _format_text_value(value: object) -> str:
    text = str(value)
    return repr(text) if isinstance(value, str) and (" " in text or not text) else text
