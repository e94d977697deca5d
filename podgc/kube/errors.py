"""ApiError, which classifies failed API requests, and the retry policy for transient ones."""

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any

import tenacity
from msgspec import DecodeError, json

from podgc.errors import PodgcError
from podgc.kube import protobuf
from podgc.kube.types import Status
from podgc.util.text import truncate

NO_RESPONSE = 0
_MAX_ATTEMPTS = 3
# A Status has no field that marks an admission failure, so match the API server's message prefix.
_ADMISSION_MESSAGE = re.compile(
    r'admission webhook "'
    r'|Internal error occurred: failed calling webhook "'
    r'|\S+ "[^"]*" is forbidden: ValidatingAdmissionPolicy '
)
_MAX_RETRY_AFTER_SECONDS = 120


class ApiError(PodgcError):
    """A request failed. `code` is the HTTP status code, or NO_RESPONSE if there was none."""

    def __init__(
        self,
        message: str,
        code: int = NO_RESPONSE,
        status: Status | None = None,
        *,
        is_misconfigured: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        # None unless the body was a Kubernetes Status, which a proxy's error page is not.
        self.status = status
        # True for an untrusted certificate or a non-Kubernetes response, which retries rarely fix.
        self.is_misconfigured = is_misconfigured
        self.retry_after = status.details.retry_after_seconds if status is not None else 0

    @classmethod
    def from_response(cls, code: int, body: bytes, retry_after: str, server: str) -> ApiError:
        if (status := _parse_status(body)) is not None:
            error = cls.from_status(code, status, server)
        elif code == 401:
            error = cls.from_unauthorized(server)
        else:
            text = truncate(" ".join(body.decode(errors="replace").split()), 100)
            error = cls(f"{server} answered {code} without a Kubernetes Status: {text}", code)
        if retry_after.isdecimal():
            error.retry_after = int(retry_after[:9])
        return error

    @classmethod
    def from_status(cls, code: int, status: Status, server: str) -> ApiError:
        message, is_from_admission = truncate(status.message, 400), _is_from_admission(status)
        if code == 401 and not is_from_admission:
            return cls.from_unauthorized(server)
        if code == 403 and " cannot " in message and not is_from_admission:
            message = f"permission denied: {message}; docs/install.md lists the required RBAC rules"
        else:
            message = f"{server} answered {code}: {message}"
        return cls(message, code, status)

    @classmethod
    def from_decode_error(cls, server: str, cause: Exception) -> ApiError:
        return cls(f"{server} sent an invalid API response: {cause}", is_misconfigured=True)

    @classmethod
    def from_unauthorized(cls, server: str) -> ApiError:
        return cls(
            f"{server} rejected the credentials (401); log in again, or check --context", 401
        )

    @property
    def is_from_admission(self) -> bool:
        """True if an admission webhook or policy denied the request, with an arbitrary `code`."""
        return self.status is not None and _is_from_admission(self.status)

    @property
    def is_transient(self) -> bool:
        has_transient_code = self.code in (NO_RESPONSE, 408, 429) or self.code >= 500
        return has_transient_code and not self.is_from_admission

    @property
    def is_conflict(self) -> bool:
        """True if a UID or resourceVersion precondition failed."""
        return self.code == 409 and self.status is not None and not self.is_from_admission

    @property
    def retry_delay(self) -> float:
        """The server's Retry-After in seconds, up to _MAX_RETRY_AFTER_SECONDS."""
        return min(self.retry_after, _MAX_RETRY_AFTER_SECONDS)

    def is_not_found(self, resource: str, name: str) -> bool:
        """Return True only for a NotFound Status of this object, not for a 404 from a proxy."""
        if self.code != 404 or self.status is None or self.is_from_admission:
            return False
        return (self.status.details.kind, self.status.details.name) == (resource, name)


def _parse_status(body: bytes) -> Status | None:
    try:
        if body.startswith(protobuf.MAGIC):
            return protobuf.decode_object(body, Status)
        status = json.decode(body, type=Status)
    except ValueError, DecodeError, RecursionError:
        return None
    return status if status.kind == "Status" else None


def _is_from_admission(status: Status) -> bool:
    return _ADMISSION_MESSAGE.match(status.message) is not None


_backoff = tenacity.wait_exponential(multiplier=0.1) + tenacity.wait_random(0, 0.05)


def _get_retry_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return max(_backoff(state), error.retry_delay if isinstance(error, ApiError) else 0)


# List what to retry: predicates such as retry_if_not_exception_type also retry CancelledError.
_with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.is_transient),
    stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
    wait=_get_retry_delay,
    reraise=True,
)


def retry_transient[**P, T](
    request: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate `request` so that a transient ApiError is retried, up to _MAX_ATTEMPTS calls.

    The first attempt bypasses tenacity, whose decorator (9.3) costs 43 µs of CPU per call, or 5%
    of a delete. If that attempt fails, its error is replayed as tenacity's first attempt.
    """

    @functools.wraps(request)
    async def call_with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await request(*args, **kwargs)
        except ApiError as error:
            first_failure = [error]

        @_with_retries
        async def run_attempt() -> T:
            if first_failure:
                raise first_failure.pop()
            return await request(*args, **kwargs)

        return await run_attempt()

    return call_with_retries
