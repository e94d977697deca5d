"""An OIDC issuer on loopback: discovery, its signing key, and the refresh grant."""

import base64
import json
import secrets
import ssl
import time
from urllib.parse import parse_qsl, unquote_plus

import trustme
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from podgc.demo.control_plane import LoopbackServer, QuietHandler, encode_base64

CLIENT_ID = "kubernetes"


def _encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class OidcIssuer(LoopbackServer):
    """Appends every token that it issues to `secrets`."""

    def __init__(self, directory):
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "issuer.invalid").configure_cert(tls)
        super().__init__(_Handler, tls)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.ca_file = directory / "issuer.crt"
        authority.cert_pem.write_to_path(self.ca_file)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.client_secret, self.client_auth_location = "s3cret +/é", "header"
        self.rotates_refresh_tokens, self.token_lifetime_seconds = False, 3600
        # Maps a path to the status and body that replace its normal response.
        self.faults = {}
        self.refresh_count, self.secrets, self._user_by_refresh_token = 0, [], {}

    def get_apiserver_flags(self):
        return [
            f"--oidc-issuer-url={self.url}",
            f"--oidc-client-id={CLIENT_ID}",
            f"--oidc-ca-file={self.ca_file}",
            "--oidc-signing-algs=ES256",
            "--oidc-username-prefix=-",
            "--oidc-groups-claim=groups",
        ]

    def make_user(self, name="olga", **changes):
        """Return a kubeconfig user with an expired id-token. None in `changes` removes a key."""
        config = {
            "idp_issuer_url": self.url,
            "idp_certificate_authority_data": encode_base64(self.ca_file.read_bytes()),
            "client_id": CLIENT_ID,
            "client_secret": self.client_secret,
            "id_token": self.issue_id_token(name, -60),
            "refresh_token": self._issue_refresh_token(name),
        } | changes
        config = {k.replace("_", "-"): v for k, v in config.items() if v is not None}
        return {"auth-provider": {"name": "oidc", "config": config}}

    def issue_id_token(self, name, lifetime_seconds):
        claims = {"iss": self.url, "aud": CLIENT_ID, "sub": name, "groups": ["system:masters"]}
        # The nonce has the characters in which URL-safe base64 differs.
        claims |= {"exp": int(time.time() + lifetime_seconds), "nonce": "???>>>"}
        text = ".".join(
            _encode_base64url(json.dumps(part).encode()) for part in ({"alg": "ES256"}, claims)
        )
        signature = self._key.sign(text.encode(), ec.ECDSA(hashes.SHA256()))
        numbers = utils.decode_dss_signature(signature)
        self.secrets.append(_encode_base64url(b"".join(number.to_bytes(32) for number in numbers)))
        return f"{text}.{self.secrets[-1]}"

    def _issue_refresh_token(self, name):
        token = secrets.token_hex(16)
        self.secrets.append(token)
        self._user_by_refresh_token[token] = name
        return token

    def get_response(self, path, authorization, form):
        if path in self.faults:
            return self.faults[path]
        if path == "/.well-known/openid-configuration":
            endpoints = {"jwks_uri": f"{self.url}/keys", "token_endpoint": f"{self.url}/token"}
            return 200, {"issuer": self.url} | endpoints
        if path == "/keys":
            point = self._key.public_key().public_numbers()
            x, y = (_encode_base64url(number.to_bytes(32)) for number in (point.x, point.y))
            return 200, {"keys": [{"kty": "EC", "crv": "P-256", "x": x, "y": y}]}
        return self._handle_refresh_grant(authorization, form) if path == "/token" else (404, {})

    def _handle_refresh_grant(self, authorization, form):
        client = [form.get("client_id"), form.get("client_secret")]
        if self.client_auth_location == "header":
            login = base64.b64decode(authorization.removeprefix("Basic ")).decode()
            client = list(map(unquote_plus, login.split(":")))
        if client != [CLIENT_ID, self.client_secret]:
            return 401, {"error": "invalid_client"}
        presented = form.get("refresh_token")
        if (
            form.get("grant_type") != "refresh_token"
            or presented not in self._user_by_refresh_token
        ):
            return 400, {"error": "invalid_grant", "error_description": f"not valid: {presented}"}
        self.refresh_count += 1
        id_token = self.issue_id_token(
            self._user_by_refresh_token[presented], self.token_lifetime_seconds
        )
        tokens = {"access_token": "unused", "token_type": "Bearer", "id_token": id_token}
        if self.rotates_refresh_tokens:
            tokens["refresh_token"] = self._issue_refresh_token(
                self._user_by_refresh_token.pop(presented)
            )
        return 200, tokens


class _Handler(QuietHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        form = dict(parse_qsl(body, keep_blank_values=True))
        status, response = self.server.get_response(
            self.path, self.headers.get("Authorization", ""), form
        )
        data = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET
