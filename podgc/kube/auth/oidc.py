"""Refreshes the id-token of `auth-provider: oidc`. New tokens are kept only in memory."""

import base64
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus

import aiohttp
import msgspec
from kubernetes_asyncio.config import ConfigException
from kubernetes_asyncio.config.openid import OpenIDRequestor
from yarl import URL

from podgc.kube.auth.kubeconfig import Cluster, OidcSettings
from podgc.kube.errors import ApiError
from podgc.kube.transport import get_proxy_url

# kubectl's margin. kubernetes-asyncio's is five minutes, the full lifetime of some tokens.
_REFRESH_MARGIN_SECONDS = 10
_REQUEST_TIMEOUT_SECONDS = 30
# The library does not validate responses: a malformed one raises one of the last three types.
_REFRESH_ERRORS = (ConfigException, aiohttp.ClientError, OSError, KeyError, TypeError, ValueError)


class _Claims(msgspec.Struct):
    exp: float = 0


class _Tokens(msgspec.Struct):
    id_token: str | None = None
    refresh_token: str | None = None


class OidcTokenSource(OpenIDRequestor):
    def __init__(
        self, settings: OidcSettings, create_tls_context: Callable[[], ssl.SSLContext]
    ) -> None:
        issuer = settings.idp_issuer_url or ""
        super().__init__(settings.client_id or "", settings.client_secret or "", issuer)
        self._tokens = _Tokens(settings.id_token, settings.refresh_token)
        self._create_tls_context = create_tls_context
        self._proxy = get_proxy_url(Cluster(server=issuer))

    async def get_id_token(self) -> tuple[str, float]:
        """Return a valid id-token and the Unix time at which it needs a refresh."""
        token = self._tokens.id_token
        if not token or _get_refresh_time(token) <= time.time():
            token = await self._refresh()
        return token, _get_refresh_time(token)

    async def _refresh(self) -> str:
        if not self._tokens.refresh_token:
            raise ApiError("no valid OIDC id-token, and no refresh-token; log in again", 401)
        try:
            tokens = msgspec.convert(await self.refresh_token(self._tokens.refresh_token), _Tokens)
        except _REFRESH_ERRORS as error:
            cause = error.__cause__ if type(error) is ConfigException else error
            raise self._make_issuer_error(_describe_error(cause)) from None
        self._tokens = _Tokens(tokens.id_token, tokens.refresh_token or self._tokens.refresh_token)
        if not tokens.id_token:
            raise self._make_issuer_error(
                "returned no id-token; log in again, with the scope `openid`"
            )
        return tokens.id_token

    def _make_issuer_error(self, problem: str) -> ApiError:
        return ApiError(f"the OIDC issuer {URL(self._issuer_url).origin()} {problem}", 401)

    def _client_session(self) -> aiohttp.ClientSession:
        """Override the library, which skips TLS verification without a CA and fails with one."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._create_tls_context()),
            headers={"Accept": "application/json"},
            proxy=self._proxy,
            raise_for_status=True,
            timeout=aiohttp.ClientTimeout(_REQUEST_TIMEOUT_SECONDS),
        )

    async def _post(self, client: aiohttp.ClientSession, *args: Any, **kwargs: Any) -> Any:
        """Like kubectl, send the client credentials as Basic auth, and on failure in the form."""
        basic_auth = aiohttp.encode_basic_auth(
            *map(quote_plus, (self._client_id, self._client_secret))
        )
        try:
            return await super()._post(
                client, *args, **kwargs, headers={"Authorization": basic_auth}
            )
        except aiohttp.ClientResponseError:
            form = kwargs["data"] | {"client_id": self._client_id}
            if self._client_secret:
                form["client_secret"] = self._client_secret
            return await super()._post(client, *args, data=form)


def _get_refresh_time(token: str) -> float:
    try:
        _, claims, _ = token.split(".")
        expiry = msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).exp
    except ValueError, RecursionError:
        raise ApiError("the OIDC id-token is not a JWT; log in again", 401) from None
    return expiry - _REFRESH_MARGIN_SECONDS


def _describe_error(error: BaseException | None) -> str:
    """Describe `error` without aiohttp's message, which can contain tokens or passwords."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "has a bad certificate; check idp-certificate-authority"
        case aiohttp.ClientHttpProxyError() | aiohttp.ClientProxyConnectionError():
            return "cannot be reached through the proxy; check HTTPS_PROXY"
        case aiohttp.ClientResponseError(status=400 | 401 | 403):
            return f"rejected the refresh-token or the client ({error.status}); log in again"
        case aiohttp.ClientResponseError() if error.status >= 400:
            return f"answered {error.status}; check idp-issuer-url"
        case aiohttp.ClientConnectionError() | OSError():
            return "cannot be reached; check the network and idp-issuer-url"
    return "sent an invalid response; check idp-issuer-url"
