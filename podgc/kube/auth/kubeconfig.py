"""Selects the cluster and the user as kubectl does, or raises. Never writes to a kubeconfig."""

import base64
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from yarl import URL

from podgc.errors import InputError, PodgcError
from podgc.util.text import quote_value
lazy from podgc.kube.auth.merger import MergedKubeconfig
lazy from podgc.util.yaml import read_yaml

ENTRY_KINDS = ("cluster", "context", "user")
_MAX_KUBECONFIG_BYTES = 64 * 2**20
_SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_EXEC_V1, _EXEC_V1BETA1 = (f"client.authentication.k8s.io/{v}" for v in ("v1", "v1beta1"))


class Base64(bytes):
    """Base64 data that may contain line breaks, which Go accepts and msgspec's decoder rejects."""


def _decode_base64(_: type, text: object) -> Base64:
    if not isinstance(text, str):
        raise TypeError("Expected base64 text")
    return Base64(base64.b64decode("".join(text.splitlines()), validate=True))


class _Section(Struct, frozen=True, rename="kebab"):
    def __repr__(self) -> str:
        return type(self).__name__  # The fields may contain secrets.


class Extension(_Section, frozen=True):
    name: str = ""
    extension: Any = None


class Cluster(_Section, frozen=True):
    server: str = ""
    tls_server_name: str | None = None
    insecure_skip_tls_verify: bool | None = None
    certificate_authority: str | None = None
    certificate_authority_data: Base64 | None = None
    proxy_url: str | None = None
    disable_compression: bool | None = None
    extensions: list[Extension] | None = None


class ExecEnvVar(_Section, frozen=True):
    name: str = ""
    value: str | None = None


class ExecConfig(_Section, frozen=True, rename="camel"):
    command: str = ""
    api_version: str = ""
    args: list[str] | None = None
    env: list[ExecEnvVar] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: str | None = None


class OidcSettings(_Section, frozen=True):
    idp_issuer_url: str | None = None
    idp_certificate_authority: str | None = None
    idp_certificate_authority_data: Base64 | None = None
    client_id: str | None = None
    client_secret: str | None = None
    id_token: str | None = None
    refresh_token: str | None = None


class AuthProvider(_Section, frozen=True):
    name: str = ""
    config: OidcSettings = OidcSettings()


class User(_Section, frozen=True):
    token: str | None = None
    token_file: str | None = field(name="tokenFile", default=None)
    client_certificate: str | None = None
    client_certificate_data: Base64 | None = None
    client_key: str | None = None
    client_key_data: Base64 | None = None
    as_user: str | None = field(name="as", default=None)
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None
    exec: ExecConfig | None = None
    auth_provider: AuthProvider | None = None
    username: str | None = None
    password: str | None = None


class _Context(_Section, frozen=True):
    cluster: str | None = None
    user: str | None = None
    namespace: str | None = None


class _NamedEntry(_Section, frozen=True):
    """Only the selected entries are converted further, so errors in the others are ignored."""

    name: str = ""
    cluster: dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    user: dict[str, Any] | None = None


class KubeconfigFile(_Section, frozen=True):
    current_context: str | None = None
    clusters: list[_NamedEntry] | None = None
    contexts: list[_NamedEntry] | None = None
    users: list[_NamedEntry] | None = None

    def get_entries(self, kind: str) -> Sequence[_NamedEntry]:
        return getattr(self, f"{kind}s") or ()


class ClientConfig(_Section, frozen=True):
    """One cluster and one identity. All file paths are absolute."""

    name: str
    cluster: Cluster
    user: User
    # The context's or the pod's namespace. It locates the Lease and does not restrict the scope.
    namespace: str

    @property
    def server(self) -> str:
        """The server URL without its query and fragment, which could contain secrets."""
        return str(URL(self.cluster.server).with_query(None).with_fragment(None)).rstrip("/")


def load_client_config(kubeconfig: str | None, context: str | None) -> ClientConfig:
    """Load the file `kubeconfig`, or else $KUBECONFIG, ~/.kube/config or the in-cluster config."""
    names = get_kubeconfig_paths(kubeconfig)
    paths = [Path(name).absolute() for name in names]
    if existing := [path for path in paths if kubeconfig or path.exists()]:
        return _load_context(existing, context)
    if not _get_paths_from_environment() and not context and (config := _load_in_cluster_config()):
        return config
    raise PodgcError(
        f"no kubeconfig at {', '.join(names)}; pass --kubeconfig, "
        "or read saved pods with `podgc report -f FILE`"
    )


def get_kubeconfig_paths(kubeconfig: str | None) -> list[str]:
    if kubeconfig:
        return [kubeconfig]
    # Path.home() would raise for a UID that has no passwd entry.
    return _get_paths_from_environment() or [os.path.expanduser("~/.kube/config")]  # noqa: PTH111


def _get_paths_from_environment() -> list[str]:
    return [name for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]


def read_kubeconfig(path: Path) -> KubeconfigFile:
    """Parse one file. Unlike kubernetes-asyncio, accept UTF-16 and keep content out of errors."""
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_KUBECONFIG_BYTES + 1)
        if len(data) > _MAX_KUBECONFIG_BYTES:
            raise ValueError(f"is larger than the limit of {_MAX_KUBECONFIG_BYTES >> 20} MiB")
        file = msgspec.convert(next(iter(read_yaml(data)), {}), KubeconfigFile)
        for kind in ENTRY_KINDS:
            for name, count in Counter(entry.name for entry in file.get_entries(kind)).items():
                if count > 1:
                    raise ValueError(f"two {kind}s are named {quote_value(name)}")
    except OSError as error:
        raise InputError(f"kubeconfig {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"kubeconfig {path}: {error}") from None
    return file


@contextmanager
def _ensure_home_variable() -> Iterator[None]:
    """Set a temporary HOME if the UID has no home directory, so that Path.home() cannot raise."""
    is_missing = os.path.expanduser("~") == "~" and "HOME" not in os.environ  # noqa: PTH111
    if is_missing:
        os.environ["HOME"] = os.devnull
    try:
        yield
    finally:
        if is_missing:
            del os.environ["HOME"]


def _load_context(paths: list[Path], context_name: str | None) -> ClientConfig:
    files, origin = {path: read_kubeconfig(path) for path in paths}, ", ".join(map(str, paths))
    # This triggers the lazy import of kubernetes-asyncio, which calls Path.home().
    with _ensure_home_variable():
        merged = MergedKubeconfig(files)

    def load_section[S: _Section](kind: str, name: str, section_type: type[S]) -> tuple[Path, S]:
        if not (entry := merged.find_entry(kind, name)):
            raise InputError(
                f"kubeconfig {origin}: no {kind} is named {quote_value(name)}; "
                f"see `kubectl config get-{kind}s`"
            )
        path, fields = entry
        try:
            return path.parent, msgspec.convert(fields, section_type, dec_hook=_decode_base64)
        except msgspec.ValidationError as error:
            raise InputError(f"kubeconfig {path}, {kind} {quote_value(name)}: {error}") from None

    if not (name := context_name or merged.current_context):
        raise InputError(f"kubeconfig {origin}: no current-context is set; pass --context")
    _, context = load_section("context", name, _Context)
    directory, cluster = load_section("cluster", context.cluster or "", Cluster)
    cluster, user = _resolve_paths(cluster, directory, "certificate_authority"), User()
    # As in kubectl, a context without a user selects the user whose name is empty, if any.
    if context.user or merged.find_entry("user", ""):
        directory, user = load_section("user", context.user or "", User)
        user = _resolve_paths(user, directory, "token_file", "client_certificate", "client_key")
        # A command without a path separator is looked up on PATH instead.
        if user.exec and os.sep in user.exec.command:
            user = replace(user, exec=_resolve_paths(user.exec, directory, "command"))
    if problem := _validate_config(cluster, user):
        raise InputError(f"kubeconfig {origin}, context {quote_value(name)}: {problem}")
    if URL(cluster.server).scheme == "http":
        # Like kubectl, send no credentials over plain HTTP, for example to `kubectl proxy`.
        impersonation_fields = ("as_user", "as_uid", "as_groups", "as_user_extra")
        user = User(**{key: getattr(user, key) for key in impersonation_fields})
        cluster = replace(cluster, certificate_authority=None, certificate_authority_data=None)
    return ClientConfig(name, cluster, user, context.namespace or "default")


def _resolve_paths[S: _Section](section: S, directory: Path, *keys: str) -> S:
    """Make the paths in the fields `keys` absolute, relative to the kubeconfig's `directory`."""
    paths = {key: value for key in keys if (value := getattr(section, key))}
    return replace(section, **{key: os.path.normpath(directory / v) for key, v in paths.items()})


def _validate_config(cluster: Cluster, user: User) -> str | None:
    """Return a message for the first invalid or unsupported setting, or None."""
    if not is_http_url(cluster.server):
        return "the cluster's server must be a URL that starts with https://"
    if "@" in URL(cluster.server).raw_authority:
        return "the cluster's server URL contains a username; move it to the user's entry"
    if cluster.proxy_url and not is_http_url(cluster.proxy_url):
        return "proxy-url must start with http:// or https://; for SOCKS, use `kubectl proxy`"
    if cluster.insecure_skip_tls_verify and (
        cluster.certificate_authority or cluster.certificate_authority_data
    ):
        return "insecure-skip-tls-verify and a certificate authority are mutually exclusive"
    for section, key in (
        (cluster, "certificate_authority"),
        (user, "client_certificate"),
        (user, "client_key"),
    ):
        if getattr(section, key) and getattr(section, f"{key}_data"):
            return "{0} and {0}-data are both set; keep one".format(key.replace("_", "-"))
    if (user.client_certificate or user.client_certificate_data) and not (
        user.client_key or user.client_key_data
    ):
        return "the client certificate has no client-key"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        return "as-uid, as-groups and as-user-extra require `as`"
    if user.password and not user.username:
        return "the password has no username"
    if user.username and (user.token or user.token_file):
        return "a username and a token are mutually exclusive"
    if user.auth_provider and user.exec:
        return "auth-provider and exec are mutually exclusive"
    if user.auth_provider:
        return _validate_auth_provider(user.auth_provider)
    return _validate_exec_config(user.exec) if user.exec else None


def _validate_auth_provider(provider: AuthProvider) -> str | None:
    if provider.name != "oidc":
        return "the only supported auth-provider is oidc; use an exec plugin"
    if not (provider.config.client_id and is_http_url(provider.config.idp_issuer_url or "")):
        return "the oidc auth-provider needs a client-id, and a URL as idp-issuer-url"
    return None


def _validate_exec_config(plugin: ExecConfig) -> str | None:
    if not plugin.command:
        return "exec has no command"
    if plugin.api_version not in (_EXEC_V1, _EXEC_V1BETA1):
        return f"exec's apiVersion must be {_EXEC_V1} or v1beta1; regenerate the kubeconfig"
    default_mode = "IfAvailable" if plugin.api_version == _EXEC_V1BETA1 else None
    if (plugin.interactive_mode or default_mode) not in ("Never", "IfAvailable", "Always"):
        return "exec's interactiveMode must be Never, IfAvailable or Always"
    if not all(variable.name for variable in plugin.env or ()):
        return "an entry in exec's env has no name"
    return None


def is_http_url(text: str) -> bool:
    try:
        url = URL(text)
        return url.scheme in ("http", "https") and bool(url.host and url.port)
    except ValueError:
        return False


def _load_in_cluster_config() -> ClientConfig | None:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port and port.isdecimal() and (_SERVICE_ACCOUNT_DIRECTORY / "token").exists()):
        return None
    cluster = Cluster(
        server=str(URL.build(scheme="https", host=host, port=int(port))),
        certificate_authority=str(_SERVICE_ACCOUNT_DIRECTORY / "ca.crt"),
        # Inside the cluster, gzip costs the API server more than it saves.
        disable_compression=True,
    )
    namespace_file = _SERVICE_ACCOUNT_DIRECTORY / "namespace"
    namespace = namespace_file.read_text().strip() if namespace_file.exists() else "default"
    return ClientConfig(
        "in-cluster", cluster, User(token_file=str(_SERVICE_ACCOUNT_DIRECTORY / "token")), namespace
    )
