"""Object storage for the archive: the local directory or bucket that `--archive` names."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
lazy import asyncio

lazy from obstore.exceptions import AlreadyExistsError, BaseError
lazy from obstore.store import LocalStore, ObjectStore, from_url

from podgc.errors import PodgcError
from podgc.util.text import truncate

_REQUEST_TIMEOUT_SECONDS = 30
_TRANSFER_TIMEOUT_SECONDS = 600
_RETRY_CONFIG: Any = {
    "max_retries": 2,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}


class StoreError(PodgcError):
    """A request to the archive's directory or bucket failed or timed out."""


class Store:
    """Every request has a timeout, and every failure raises StoreError."""

    def __init__(self, address: str, *, for_writing: bool = False) -> None:
        self.address, self._is_for_writing = address, for_writing
        self._directory = None if "://" in address else _resolve_directory(address)
        try:
            self._store = self._open_store()
        except (BaseError, OSError, ValueError) as error:
            raise self._wrap_error(error) from None

    @property
    def canonical_address(self) -> str:
        """The URL, or the directory's absolute path."""
        return str(self._directory or self.address)

    def get_address(self, key: str) -> str:
        return f"{self.address.rstrip('/')}/{key}"

    async def has_object(self, key: str) -> bool:
        """Return whether `key` exists and is not empty. A power loss can leave an empty file."""
        async with self._guard_request():
            with suppress(FileNotFoundError):
                return (await self._store.head_async(key))["size"] > 0
        return False

    async def get(self, key: str) -> bytes | None:
        if self._directory and not self._is_for_writing:
            return self._read_file(self._directory / key)
        # Only CLI commands download logs, which can be large. They open the store read-only.
        async with self._guard_request(
            _REQUEST_TIMEOUT_SECONDS if self._is_for_writing else _TRANSFER_TIMEOUT_SECONDS
        ):
            with suppress(FileNotFoundError):
                return bytes(await (await self._store.get_async(key)).bytes_async())
        return None

    async def put(self, key: str, data: bytes | AsyncIterator[bytes]) -> None:
        """Write `data` to `key` atomically. The write is durable when this returns."""
        async with self._guard_request(
            _REQUEST_TIMEOUT_SECONDS if isinstance(data, bytes) else _TRANSFER_TIMEOUT_SECONDS
        ):
            await self._upload(key, data, max_concurrency=1)

    async def create(self, key: str, data: bytes) -> bool:
        """Write `data` unless `key` already has content. Return whether `data` was written."""
        async with self._guard_request():
            with suppress(AlreadyExistsError):
                await self._upload(key, data, mode="create")
                return True
        if await self.has_object(key):
            return False
        if not self._directory:
            # S3 also rejects a conditional write during a concurrent one, which can still fail.
            raise StoreError(f"archive {self.address}: {key} has a concurrent write in progress")
        await self.put(key, data)
        return True

    async def delete(self, key: str) -> None:
        async with self._guard_request():
            with suppress(FileNotFoundError):
                await self._store.delete_async(key)

    async def list_keys(self, prefix: str) -> dict[str, float]:
        """Return the last-modified time of each key under `prefix`, recursively."""
        async with self._guard_request(_TRANSFER_TIMEOUT_SECONDS):
            listing = await self._store.list(prefix).collect_async()
        return {item["path"]: item["last_modified"].timestamp() for item in listing}

    async def list_prefixes(self, parent: str = "") -> list[str]:
        """Return the names of the prefixes (subdirectories) directly under `parent`."""
        async with self._guard_request():
            listing = await self._store.list_with_delimiter_async(parent or None)
        return [path.rstrip("/").rpartition("/")[2] for path in listing["common_prefixes"]]

    def _open_store(self) -> ObjectStore:
        if not self._directory:
            return _open_bucket(self.address)
        if self._is_for_writing:
            _make_private_directory(self._directory)
        elif not self._directory.is_dir():
            raise StoreError(f"archive {self.address}: no such directory")
        return LocalStore(self._directory, automatic_cleanup=True)

    def _read_file(self, path: Path) -> bytes | None:
        """Read synchronously. This is much faster than obstore, but blocks the event loop."""
        try:
            return path.read_bytes()
        except FileNotFoundError, IsADirectoryError:
            return None
        except OSError as error:
            raise self._wrap_error(error) from None

    async def _upload(self, key: str, data: bytes | AsyncIterator[bytes], **options: Any) -> None:
        """For a local directory, also set the modes and call fsync, which obstore does not do."""
        if self._directory:
            # A concurrent delete can remove an empty parent directory. obstore then recreates it.
            with suppress(FileNotFoundError):
                await asyncio.to_thread(_make_private_directory, (self._directory / key).parent)
        await self._store.put_async(key, data, **options)
        if self._directory:
            await asyncio.to_thread(_protect_and_sync_file, self._directory / key)

    @asynccontextmanager
    async def _guard_request(
        self, timeout: float = _REQUEST_TIMEOUT_SECONDS
    ) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout):
                yield
        except (BaseError, OSError, ValueError) as error:
            raise self._wrap_error(error) from None

    def _wrap_error(self, error: Exception) -> StoreError:
        # obstore appends a dump of its Rust error structures after "Debug source:".
        cause = " ".join(str(error).partition("Debug source:")[0].split())
        return StoreError(f"archive {self.address}: {truncate(cause, 600) or 'request timed out'}")


def _resolve_directory(address: str) -> Path:
    try:
        return Path(address).expanduser().absolute()
    except RuntimeError:
        raise StoreError(f"archive {address}: no such home directory") from None


def _open_bucket(url: str) -> ObjectStore:
    """Open a bucket. An http:// S3 endpoint is allowed unless AWS_ALLOW_HTTP says otherwise."""
    endpoints = (value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
    is_http = url.startswith("s3:") and any(
        value.lower().startswith("http:") for value in endpoints
    )
    # `client_options` replaces all the client settings from the environment, such as AWS_TIMEOUT.
    if is_http and "AWS_ALLOW_HTTP" not in os.environ:
        return from_url(url, retry_config=_RETRY_CONFIG, client_options={"allow_http": True})
    return from_url(url, retry_config=_RETRY_CONFIG)


def _make_private_directory(path: Path) -> None:
    """Create `path` and its missing parents with mode 0700. Existing directories keep theirs."""
    if not path.is_dir():
        _make_private_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)


def _protect_and_sync_file(file: Path) -> None:
    # Some volumes, such as SMB shares, fix the modes at mount time and reject chmod.
    with suppress(OSError):
        file.chmod(0o600)
    for path in (file, file.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_BUCKET_URL = re.compile(r"(s3|gs|az)://[A-Za-z0-9._-]+(/(?!\.\.?(/|$))[\w.=+-]+)*", re.ASCII)
_SCHEMES = "s3[an]?|gc?s|az|azure|abfss?|wasbs?|adl|https?|file|arn"
_MALFORMED_URL = re.compile(
    # A known scheme with a wrong separator: s3//bucket, s3:bucket, s3;//bucket, s3/:/bucket.
    rf"(?:{_SCHEMES})\s*(?:[:;\\]|/[/:]|\.//)"
    # Any scheme with one slash. A single letter is a Windows drive.
    r"|[a-z][a-z0-9+.-]+:[/\\]"
    # Any name before two slashes, a host with a port, an rclone remote, or literal quotes.
    r"|[a-z0-9+.-]*//|[a-z0-9+.-]{2,}:[^/]*/|[\"']"
    # A provider's endpoint without a scheme.
    r"|[a-z0-9.-]*\b(?:amazonaws\.com|googleapis\.com|core\.windows\.net)(?:[/:]|$)",
    re.IGNORECASE,
)


def parse_address(text: str) -> str:
    """Return the normalized bucket URL or the directory path in `text`, or raise ValueError.

    The error messages never quote `text`, because a rejected URL may contain a password.
    """
    scheme, is_url, rest = text.strip().partition("://")
    if not is_url or scheme.lower() == "file":
        directory = rest if is_url else text.strip()
        # A mistyped URL must not be accepted as a path: the only copy of the logs would then be
        # written to the container's ephemeral disk.
        has_host = is_url and not directory.startswith(("/", ".", "~"))
        if not directory or has_host or _MALFORMED_URL.match(directory):
            raise ValueError(
                "is neither a directory nor a URL like s3://bucket/prefix; for a directory whose "
                "name resembles a URL, start the path with ./"
            )
        return directory
    url = f"{scheme.lower()}://{rest.rstrip('/')}"
    if not _BUCKET_URL.fullmatch(url):
        raise ValueError(
            "must be a directory, or s3://, gs:// or az:// with a bucket and a prefix of letters, "
            "digits and . _ - = + /; set credentials and endpoints in environment variables"
        )
    return url
