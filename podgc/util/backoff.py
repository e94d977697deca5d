"""Exponential back-off with jitter."""

import random

# The delay is multiplied by a random factor between 1 and 1 + JITTER.
JITTER = 0.2


class Backoff:
    """Computes the delays between consecutive failures of one operation."""

    __slots__ = ("_initial_seconds", "_max_seconds", "failure_count")

    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        self.failure_count = 0

    def get_next_delay(self) -> float:
        """Count a failure and return the seconds to wait before the retry.

        The delay starts at `initial_seconds` and doubles up to `max_seconds`, plus jitter.
        """
        # The exponent is limited so that the float cannot overflow.
        delay = self._initial_seconds * 2.0 ** min(self.failure_count, 32)
        self.failure_count += 1
        return min(delay, self._max_seconds) * random.uniform(1, 1 + JITTER)

    def reset(self) -> None:
        """Start again from `initial_seconds`. Call this after a success."""
        self.failure_count = 0
