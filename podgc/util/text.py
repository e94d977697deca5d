"""Escapes, truncates and formats text for terminals and error messages."""

import io
from collections.abc import Iterator


def escape_control_characters(text: str) -> str:
    """Escape control and format characters, so that a terminal does not interpret them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decode_log_lines(data: bytes) -> Iterator[str]:
    """Yield the lines of a container log, with control characters other than tabs escaped."""
    for line in io.BytesIO(data):
        columns = line.rstrip(b"\r\n").decode(errors="backslashreplace").split("\t")
        yield "\t".join(map(escape_control_characters, columns))


def get_last_lines(data: bytes, count: int) -> bytes:
    start = len(data) - data.endswith(b"\n")
    for _ in range(count):
        if (start := data.rfind(b"\n", 0, start)) < 0:
            break
    return data[start + 1 :] if count else b""


def truncate(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def quote_value(value: object) -> str:
    """Return repr(value), truncated to 80 characters for an error message."""
    return truncate(repr(value), 80)


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
