"""Writes the secrets and configuration files of the node's daemons."""

import json
import secrets

import trustme

from tests.node.images import BUSYBOX
from tests.node.isolation import API_ADDRESS, BRIDGE, NODE_ADDRESS, POD_RANGE
from tests.node.toolchain import TOOLS

NODE_NAME = "node-1"
API_URL = f"https://{API_ADDRESS}:443"


def write_config_files(directory):
    """Write all files into `directory`, and return the administrator's token."""
    authority, token = trustme.CA(), secrets.token_hex(16)
    authority.cert_pem.write_to_path(directory / "ca.crt")
    server = authority.issue_cert(API_ADDRESS)
    server.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    trustme.CA().private_key_pem.write_to_path(directory / "accounts.key")
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (directory / "kubeconfig").write_text(render_kubeconfig(directory, token))
    (directory / "kubelet.json").write_text(json.dumps(_build_kubelet_config(directory)))
    (directory / "containerd.toml").write_text(_render_containerd_config(directory))
    (directory / "cni").mkdir()
    (directory / "cni/pods.conflist").write_text(json.dumps(_build_cni_config()))
    return token


def render_kubeconfig(directory, token):
    cluster = {"server": API_URL, "certificate-authority": str(directory / "ca.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "node",
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "user"}}],
        "clusters": [{"name": "node", "cluster": cluster}],
        "users": [{"name": "user", "user": {"token": token}}],
    }
    return json.dumps(config)


def _build_kubelet_config(directory):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        # Anonymous access is safe: this address exists only in the node's network namespace.
        "address": NODE_ADDRESS,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": str(directory / "volume-plugins"),
        "resolvConf": "",
        "makeIPTablesUtilChains": False,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        # The host's disk usage and swap must not affect a test.
        "evictionHard": {},
        "imageGCHighThresholdPercent": 100,
        "failSwapOn": False,
        # A volume that is over its limit would otherwise go unnoticed for up to two minutes.
        "volumeStatsAggPeriod": "5s",
        # The defaults need CAP_SYS_RESOURCE, which root may lack.
        "oomScoreAdj": 0,
        "maxOpenFiles": 20000,
    }


def _render_containerd_config(directory):
    return f"""
version = 2
root = "{directory}/containerd"
# This plugin would write to /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{conf_dir = "{directory}/cni", bin_dir = "{TOOLS}/usr/lib/cni"}}
"""


def _build_cni_config():
    ipam = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "ipam": ipam}
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
