"""Parsing of kubeconfig files. tests/integration/test_credentials.py compares with kubectl."""

import pytest

from podgc.errors import InputError
from podgc.kube.auth.kubeconfig import load_client_config


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a: " + "[" * 101 + "]" * 101, "nesting is deeper than the limit"),
        (f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 20}]", "aliases expand past the limit"),
        ("users: []\nusers: []", "the key 'users' is repeated"),
        ("users: !!binary s3cret", "tags are not supported"),
        ("users: [s3cret]", r"Expected `object`, got `str` - at `\$.users\[0\]`$"),
    ],
    ids=["nesting", "aliases", "repeated", "tag", "shape"],
)
def test_yaml_limits_apply_to_kubeconfig(tmp_path, text, expected_message):
    (tmp_path / "config").write_text(text)

    with pytest.raises(InputError, match=expected_message):
        load_client_config(str(tmp_path / "config"), None)
