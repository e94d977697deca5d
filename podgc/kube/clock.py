"""The clock that pod ages are measured with, corrected for skew against the API server."""

import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from functools import lru_cache

# HTTP Date headers are truncated to whole seconds.
_DATE_RESOLUTION_SECONDS = 1.0


class ServerClock:
    """Estimates the API server's time from the Date headers of its responses."""

    def __init__(self, on_step: Callable[[], None] | None = None) -> None:
        """`on_step` is called when the server's clock jumps, which invalidates pending timers."""
        self._on_step = on_step
        # A lower bound of the server's time minus time.monotonic().
        self._offset: float | None = None

    def observe(self, date_header: str, sent_at: float) -> None:
        """Update the estimate from the response to a request sent at monotonic time `sent_at`."""
        try:
            server_time = _parse_http_date(date_header)
        except ValueError:
            return
        min_offset = server_time - time.monotonic()
        max_offset = server_time + _DATE_RESOLUTION_SECONDS - sent_at
        previous = self._offset
        if previous is None or not min_offset <= previous <= max_offset:
            self._offset = min_offset
            step = 0 if previous is None else abs(min_offset - previous)
            if self._on_step and step > _DATE_RESOLUTION_SECONDS:
                self._on_step()

    def now(self) -> float:
        """Return the earlier of the local and the server's time, so that no TTL expires early."""
        return time.time() - self.get_skew()

    def get_server_time(self) -> float:
        return time.time() - self._get_signed_skew()

    def get_skew(self) -> float:
        """Return the seconds by which the local clock is ahead of the server's, or 0."""
        return max(self._get_signed_skew(), 0)

    def _get_signed_skew(self) -> float:
        if self._offset is None:
            return 0
        skew = time.time() - (time.monotonic() + self._offset)
        return skew if abs(skew) > _DATE_RESOLUTION_SECONDS else 0


@lru_cache(1)
def _parse_http_date(date_header: str) -> float:
    return parsedate_to_datetime(date_header).timestamp()
