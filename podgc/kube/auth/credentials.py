"""Provides the request headers and TLS context, and reloads them as credentials rotate."""

import asyncio
import base64
import errno
import os
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from podgc.kube.auth.exec_plugin import run_plugin
from podgc.kube.auth.kubeconfig import ClientConfig, OidcSettings, User
from podgc.kube.errors import ApiError
from podgc.util.time import NEVER
lazy from podgc.kube.auth.oidc import OidcTokenSource

_RELOAD_INTERVAL_SECONDS = 60
# The minimum time between two loads, even if the credentials have expired or were rejected.
_MIN_RELOAD_INTERVAL_SECONDS = 1


class Credential(Struct, frozen=True):
    headers: list[tuple[str, str]]
    tls: ssl.SSLContext
    secrets: tuple[str, ...]

    def __repr__(self) -> str:
        return "Credential"

    def redact(self, body: bytes) -> bytes:
        """Remove the secrets from an error response. Some gateways echo a rejected token."""
        for secret in self.secrets:
            body = body.replace(secret.encode(), b"[token]")
        return body


class CredentialProvider:
    """Caches the current Credential. A failure to load one is an ApiError with code 401."""

    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        self._lock = asyncio.Lock()
        self._loaded: Credential | ApiError | None = None
        self._loaded_at = -NEVER
        self._expires_at = -NEVER
        # The fallback for an unreadable tokenFile, until that file has been read once.
        self._inline_token = config.user.token
        # The fallback while credential files are being replaced. Cleared by a 401.
        self._last_valid: Credential | None = None
        # aiohttp pools connections by SSLContext, so reuse the context until its inputs change.
        self._tls: tuple[tuple[bytes | None, bytes | None], ssl.SSLContext] | None = None
        provider = config.user.auth_provider
        self._oidc = _create_oidc_token_source(provider.config) if provider else None

    async def get_current(self) -> Credential:
        async with self._lock:
            is_recent = time.monotonic() < self._loaded_at + _MIN_RELOAD_INTERVAL_SECONDS
            if self._loaded is None or (time.time() >= self._expires_at and not is_recent):
                try:
                    self._loaded, self._expires_at = await self._load()
                except ApiError as error:
                    self._loaded = self._last_valid or error
                self._loaded_at = time.monotonic()
            if isinstance(self._loaded, ApiError):
                raise ApiError(str(self._loaded), self._loaded.code)
            return self._loaded

    async def reload(self, rejected: Credential) -> bool:
        """Expire the credential that got a 401. Return True if a different one is available."""
        if self._loaded is rejected:
            self._expires_at, self._last_valid = -NEVER, None
        return await self.get_current() != rejected

    async def _load(self) -> tuple[Credential, float]:
        """Return a new Credential and the Unix time at which to reload it."""
        cluster, user = self._config.cluster, self._config.user
        ca_pem = cluster.certificate_authority_data or _read_file(cluster.certificate_authority)
        certificate = user.client_certificate_data or _read_file(user.client_certificate)
        key = certificate and (user.client_key_data or _read_file(user.client_key))
        # As in client-go, tokenFile overrides token. A token or a username disables both the
        # exec plugin and OIDC, and a client certificate disables only the exec plugin.
        token = self._read_token(user.token_file) if user.token_file else user.token
        plugin = None if token or user.username or certificate else user.exec
        oidc = None if token or user.username else self._oidc
        expires_at = time.time() + _RELOAD_INTERVAL_SECONDS
        if oidc:
            token, refresh_at = await oidc.get_id_token()
            expires_at = min(expires_at, refresh_at)
        if plugin:
            status = await run_plugin(plugin, cluster, ca_pem)
            token = status.token
            certificate = (status.client_certificate_data or "").encode()
            key = (status.client_key_data or "").encode()
            expiry = status.expiration_timestamp
            expires_at = expiry.timestamp() if expiry else NEVER

        headers = _build_impersonation_headers(user)
        secrets: tuple[str, ...] = ()
        if user.username:
            basic_auth = f"{user.username}:{user.password or ''}"
            secrets = base64.b64encode(basic_auth.encode()).decode(), basic_auth
            headers.append(("Authorization", f"Basic {secrets[0]}"))
        elif token := (token or "").strip():
            secrets = (token,)
            headers.append(("Authorization", f"Bearer {token}"))
        if not all(value.isprintable() for _, value in headers):
            raise ApiError("the token or an impersonated name contains a control character", 401)
        tls_inputs = ca_pem, certificate + b"\n" + key if certificate and key else None
        if self._tls is None or self._tls[0] != tls_inputs:
            self._tls = (
                tls_inputs,
                _create_tls_context(*tls_inputs, verify=not cluster.insecure_skip_tls_verify),
            )
        credential = Credential(headers, self._tls[1], secrets)
        self._last_valid = None if plugin or oidc else credential
        return credential, expires_at

    def _read_token(self, path: str) -> str | None:
        try:
            content = _read_file(path) or b""
        except ApiError:
            if self._inline_token:
                return self._inline_token
            raise
        self._inline_token = None
        return content.decode(errors="replace")


def _create_oidc_token_source(settings: OidcSettings) -> OidcTokenSource:
    def create_tls_context() -> ssl.SSLContext:
        ca_data = settings.idp_certificate_authority_data
        return _create_tls_context(
            ca_data or _read_file(settings.idp_certificate_authority), None, verify=True
        )

    return OidcTokenSource(settings, create_tls_context)


def _read_file(path: str | None) -> bytes | None:
    if not path:
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ApiError(f"cannot read credential file {path}: {error.strerror}", 401) from None
    # Ignoring an empty file could authenticate podgc as a different user.
    if not content.strip():
        raise ApiError(f"credential file {path} is empty", 401)
    return content


def _build_impersonation_headers(user: User) -> list[tuple[str, str]]:
    names = {"Impersonate-User": user.as_user, "Impersonate-Uid": user.as_uid}
    headers = [(name, value) for name, value in names.items() if value]
    headers += [("Impersonate-Group", group) for group in user.as_groups or ()]
    for key, values in (user.as_user_extra or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return headers


def _create_tls_context(
    ca_pem: bytes | None, client_pem: bytes | None, verify: bool
) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=ca_pem and ca_pem.decode("ascii", "ignore"))
    except ssl.SSLError, ValueError:
        raise ApiError("the certificate authority is not a PEM certificate", 401) from None
    # Python's default VERIFY_X509_STRICT rejects older cluster CAs that kubectl accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if client_pem:
        _load_client_certificate(context, client_pem)
    return context


def _load_client_certificate(context: ssl.SSLContext, pem: bytes) -> None:
    """Load `pem`, which contains the certificate chain followed by the private key."""
    try:
        # A pipe can be read only once, and OpenSSL reads the certificate and the key separately.
        with _expose_as_file(pem) as certificate_path, _expose_as_file(pem) as key_path:
            context.load_cert_chain(certificate_path, key_path, password="")
    except OSError as error:
        # OpenSSL tries to seek in the pipe, so ssl can report invalid PEM data as ESPIPE.
        if isinstance(error, ssl.SSLError) or error.errno == errno.ESPIPE:
            message = "the client certificate and key must be a matching pair, in PEM, unencrypted"
        else:
            message = f"cannot load the client certificate and key: {error}"
        raise ApiError(message, 401) from None


@contextmanager
def _expose_as_file(data: bytes) -> Iterator[str]:
    """Yield a path from which `data` can be read once, because ssl loads keys only from paths.

    The path is a pipe, so that a private key never reaches the disk. Windows has no /dev/fd, and
    gets a temporary file.
    """
    if sys.platform == "win32":
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "client.pem")
            path.write_bytes(data)
            yield str(path)
        return
    read_fd, write_fd = os.pipe()

    def write_pipe() -> None:
        with suppress(BrokenPipeError), os.fdopen(write_fd, "wb") as pipe:
            pipe.write(data)

    with os.fdopen(read_fd, "rb"):
        # In a thread, because the write blocks if `data` exceeds the capacity of the pipe.
        threading.Thread(target=write_pipe, daemon=True).start()
        yield f"/dev/fd/{read_fd}"
