"""A kubeconfig gives podgc the cluster and the identity that it gives kubectl, or is refused."""

import codecs
import json
import os
import textwrap

import pytest
import trustme
import yaml

from podgc.demo.binaries import install_control_plane
from podgc.demo.control_plane import encode_base64
from podgc.demo.processes import find_free_port
from tests.support.proxy import Proxy, respond_with


def make_kubeconfig_env(*paths):
    return {"KUBECONFIG": os.pathsep.join(map(str, paths))}


def make_context(name, user, cluster="main"):
    return {"name": name, "context": {"cluster": cluster, "user": user}}


def test_first_kubeconfig_file_wins_in_merge(logins):
    first = {
        "current-context": "chosen",
        "users": [{"name": "main", "user": {"token": logins.tokens["kcm"]}}],
    }
    second = logins.make_config({"token": logins.tokens["podgc"], "as": "someone-else"})
    second["contexts"] = [make_context("chosen", "main"), make_context("main", "main", "elsewhere")]
    third = logins.make_config(server=f"https://127.0.0.1:{find_free_port()}")
    third["contexts"].append(make_context("chosen", "nobody"))
    files = [logins.write_file(f"config-{n}", c) for n, c in enumerate(["", first, second, third])]

    env = make_kubeconfig_env(logins.directory / "missing", "", *files)

    assert logins.get_identity(env=env)["username"] == "kcm"


def test_context_flag_overrides_current_context(logins):
    config = logins.make_config()
    config["contexts"].append(make_context("other", "other"))
    config["users"].append({"name": "other", "user": {"token": logins.tokens["kcm"]}})
    env = make_kubeconfig_env(logins.write_file("config", config))

    assert logins.get_identity("--context", "other", env=env)["username"] == "kcm"


def test_kubeconfig_flag_overrides_environment_which_overrides_home(logins):
    flag, variable, _ = (
        logins.write_file(name, logins.make_config({"token": logins.tokens[user]}))
        for name, user in [("config-a", "admin"), ("config-b", "kcm"), (".kube/config", "podgc")]
    )
    home = {"HOME": str(logins.directory)}

    assert logins.get_username(flag, home | make_kubeconfig_env(variable)) == "admin"
    assert logins.get_identity(env=home | make_kubeconfig_env(variable))["username"] == "kcm"
    assert logins.get_identity(env=home | make_kubeconfig_env())["username"] == "podgc"


def test_relative_paths_resolve_against_their_kubeconfig(logins, monkeypatch):
    config = logins.make_config({"tokenFile": "../users/token"}, certificate_authority="pki/ca.crt")
    logins.write_file("users/config", {"users": config.pop("users")})
    logins.write_file("users/token", logins.tokens["kcm"])
    logins.write_file("clusters/config", config)
    logins.write_file("clusters/pki/ca.crt", logins.plane.ca_file.read_bytes())
    monkeypatch.chdir(logins.directory)

    assert (
        logins.get_identity(env=make_kubeconfig_env("clusters/config", "users/config"))["username"]
        == "kcm"
    )


def test_context_without_user_selects_unnamed_user(logins):
    config = logins.make_config()
    config["users"][0]["name"] = ""
    del config["contexts"][0]["context"]["user"]

    assert logins.get_username(logins.write_file("config", config)) == "podgc"


def test_incomplete_entries_of_other_contexts_are_ignored(logins):
    config = logins.make_config()
    config["clusters"].append({"name": "empty", "cluster": None})
    config["contexts"].append({"name": "empty", "context": None})
    config["users"] += [
        {"name": "plugin", "user": {"exec": {"env": [{"name": "A", "value": None}]}}},
        {"name": "legacy", "user": {"auth-provider": {"name": "gcp", "config": {"a": None}}}},
    ]

    assert logins.get_username(logins.write_file("config", config)) == "podgc"


@pytest.mark.parametrize(
    "serialize",
    [
        pytest.param(lambda c: yaml.safe_dump(c).encode("utf-8-sig"), id="bom"),
        pytest.param(lambda c: yaml.safe_dump(c, line_break="\r\n"), id="crlf"),
        pytest.param(
            lambda c: yaml.safe_dump(c, line_break="\r\n").encode("utf-16"), id="utf-16-crlf"
        ),
        pytest.param(
            lambda c: codecs.BOM_UTF16_BE + yaml.safe_dump(c).encode("utf-16-be"), id="utf-16-be"
        ),
        pytest.param(lambda c: json.dumps(c, indent="\t"), id="json-with-tabs"),
    ],
)
def test_kubeconfig_encodings_and_line_endings_are_accepted(logins, serialize):
    assert (
        logins.get_username(logins.write_file("config", serialize(logins.make_config()))) == "podgc"
    )


def test_kubeconfig_flag_is_not_split_at_colons(logins):
    assert (
        logins.get_username(logins.write_file("config:2027-01-04", logins.make_config())) == "podgc"
    )


def test_impersonation_sends_user_uid_groups_and_extras(logins):
    extra = {"scopes": ["view", "edit"], "example.com/100% sure": ["yes"]}
    user = {
        "token": logins.tokens["podgc"],
        "as": "zoë",
        "as-uid": "1234",
        "as-groups": ["system:masters", "on call"],
        "as-user-extra": extra,
    }

    assert logins.get_identity("--kubeconfig", logins.write_kubeconfig(user)) == {
        "username": "zoë",
        "uid": "1234",
        "groups": ["system:masters", "on call", "system:authenticated"],
        "extra": extra,
    }


def test_impersonated_user_lacks_permissions_of_real_user(logins):
    kubeconfig = logins.write_kubeconfig({"token": logins.tokens["podgc"], "as": "intern"})

    assert 'User "intern" cannot list' in logins.get_error(kubeconfig, code=1)


def test_token_file_may_end_in_newline(logins):
    logins.write_file("kube/token", logins.tokens["kcm"] + "\r\n")

    assert logins.get_username(logins.write_kubeconfig({"tokenFile": "token"})) == "kcm"


def test_token_file_overrides_inline_token_unless_missing(logins):
    # kubectl 1.29 ignores the file here. podgc behaves like current kubectl.
    logins.kubectl_program = install_control_plane() / "kubectl"
    kubeconfig = logins.write_kubeconfig({"token": logins.tokens["podgc"], "tokenFile": "token"})
    assert logins.get_username(kubeconfig) == "podgc"

    logins.write_file("kube/token", logins.tokens["kcm"])
    assert logins.get_username(kubeconfig) == "kcm"


def test_client_certificate_is_read_from_files(logins):
    certificate, key = logins.issue_certificate("carol")
    logins.write_file("kube/carol.crt", certificate.strip())
    logins.write_file("kube/carol.key", key)
    user = {"client-certificate": "carol.crt", "client-key": "carol.key"}

    assert logins.get_username(logins.write_kubeconfig(user)) == "carol"


@pytest.mark.parametrize("width", [10_000, 64], ids=["one-line", "wrapped"])
def test_inline_certificates_are_accepted(logins, width):
    pems = (*logins.issue_certificate("carol"), logins.plane.ca_file.read_bytes())
    certificate, key, authority = (textwrap.fill(encode_base64(pem), width) for pem in pems)
    kubeconfig = logins.write_kubeconfig(
        {"client-certificate-data": certificate, "client-key-data": key},
        certificate_authority=None,
        certificate_authority_data=authority,
    )

    assert logins.get_username(kubeconfig) == "carol"


def test_client_certificate_identity_overrides_token(logins):
    certificate, key = map(encode_base64, logins.issue_certificate("carol"))
    user = {"client-certificate-data": certificate, "client-key-data": key}

    assert (
        logins.get_username(logins.write_kubeconfig(user | {"token": logins.tokens["kcm"]}))
        == "carol"
    )


def test_server_certificate_must_match_tls_server_name(logins):
    assert logins.get_username(logins.write_kubeconfig(tls_server_name="localhost")) == "podgc"

    wrong_name = logins.write_kubeconfig(tls_server_name="other.invalid")
    assert "bad certificate" in logins.get_error_like_kubectl(wrong_name, code=1)


def test_unknown_ca_requires_insecure_skip_tls_verify(logins):
    unknown_ca = logins.write_file("unknown_ca.crt", trustme.CA().cert_pem.bytes())
    for authority in (str(unknown_ca), None):
        kubeconfig = logins.write_kubeconfig(certificate_authority=authority)
        assert "bad certificate" in logins.get_error_like_kubectl(kubeconfig, code=1)
    assert logins.get_audit_events() == []

    insecure = logins.write_kubeconfig(certificate_authority=None, insecure_skip_tls_verify=True)
    assert logins.get_username(insecure) == "podgc"


TOKEN = {"token": "s3cret"}
DATA = encode_base64(b"s3cret")
PLUGIN = {"command": "true", "apiVersion": "client.authentication.k8s.io/v1"}
# The expected message and exit code, the kubeconfig's user, and overrides for its cluster.
INVALID_CONFIGS = [
    ("rejected the credentials (401)", 1, TOKEN, {}),
    ("control character", 1, {"token": "s3cret\nX-More: 1"}, {}),
    ("Expected `str | null`", 2, {"token": ["s3cret"]}, {}),
    ("absent: No such file", 1, {"tokenFile": "absent"}, {}),
    ("/empty is empty", 1, {"tokenFile": "empty"}, {}),
    ("is empty", 1, {"client-certificate": "empty", "client-key": "empty"}, {}),
    ("has no client-key", 2, {"client-certificate-data": DATA}, {}),
    ("client-key-data", 2, {"client-certificate-data": DATA, "client-key-data": "s3cret!"}, {}),
    ("a matching pair", 1, {"client-certificate-data": DATA, "client-key-data": DATA}, {}),
    ("require `as`", 2, TOKEN | {"as-groups": ["system:masters"]}, {}),
    ("interactiveMode must be", 2, {"exec": PLUGIN}, {}),
    (
        "apiVersion must be",
        2,
        {"exec": PLUGIN | {"apiVersion": f"{PLUGIN['apiVersion']}alpha1"}},
        {},
    ),
    ("a username and a token", 2, TOKEN | {"username": "me", "password": "s3cret"}, {}),
    ("has no username", 2, {"password": "s3cret"}, {}),
    ("use an exec plugin", 2, {"auth-provider": {"name": "unknown", "config": TOKEN}}, {}),
    ("both set; keep one", 2, None, {"certificate_authority_data": DATA}),
    ("are mutually exclusive", 2, None, {"insecure_skip_tls_verify": True}),
    ("not a PEM certificate", 1, None, {"certificate_authority": "config"}),
]


@pytest.mark.parametrize(
    ("expected_message", "code", "user", "fields"),
    INVALID_CONFIGS,
    ids=[b[0] for b in INVALID_CONFIGS],
)
def test_invalid_config_fails_with_one_line_and_no_secret(
    logins, expected_message, code, user, fields
):
    logins.write_file("kube/empty", "")

    assert expected_message in logins.get_error_like_kubectl(
        logins.write_kubeconfig(user, **fields), code=code
    )


UNSUPPORTED_CONFIGS = [
    ("SOCKS", None, {"proxy_url": "socks5://me:s3cret@127.0.0.1:1"}),
    ("starts with https://", None, {"server": "127.0.0.1:{port}"}),
    ("URL contains a username", None, {"server": "https://me:s3cret@127.0.0.1:{port}"}),
]


@pytest.mark.parametrize(
    ("expected_message", "user", "fields"),
    UNSUPPORTED_CONFIGS,
    ids=[u[0] for u in UNSUPPORTED_CONFIGS],
)
def test_unsupported_config_is_rejected_before_any_request(logins, expected_message, user, fields):
    fields = {key: value.format(port=logins.plane.port) for key, value in fields.items()}

    assert expected_message in logins.get_error(logins.write_kubeconfig(user, **fields))
    assert logins.get_audit_events() == []


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"current-context": "gone"}, "no context is named 'gone'"),
        ({"users": []}, "no user is named 'main'"),
        ({"contexts": [make_context("main", "main")] * 2}, "two contexts are named 'main'"),
        ({"users": [{"name": "unused", "user": TOKEN}] * 2}, "two users are named 'unused'"),
        # For these two, kubectl would try localhost:8080.
        ({"current-context": ""}, "no current-context"),
        ({"clusters": []}, "no cluster is named 'main'"),
    ],
    ids=["context", "user", "twice", "unused-twice", "unset", "cluster"],
)
def test_missing_or_duplicate_entry_is_rejected(logins, change, expected_message):
    assert expected_message in logins.get_error(
        logins.write_file("config", logins.make_config() | change)
    )


def test_syntax_error_reports_line_number_without_content(logins):
    kubeconfig = logins.write_file("config", "users:\n- user:\n    token: s3cret: s3cret\n")

    assert "line 3" in logins.get_error_like_kubectl(kubeconfig)


def test_password_echoed_by_gateway_is_redacted(logins):
    user = {"username": "me", "password": "s3cret"}
    with Proxy(logins.plane) as gateway:
        gateway.inject(respond_with(403, f"{encode_base64(b'me:s3cret')} is me:s3cret"))
        server = json.loads(gateway.write_kubeconfig().read_text())["clusters"][0]["cluster"][
            "server"
        ]

        assert "[token] is [token]" in logins.get_error(
            logins.write_kubeconfig(user, server=server), code=1
        )


def test_token_echoed_by_gateway_is_redacted(logins):
    with Proxy(logins.plane) as gateway:
        gateway.inject(respond_with(403, f"unknown token {logins.tokens['podgc']}"))

        assert "unknown token [token]" in logins.get_error(gateway.write_kubeconfig(), code=1)
