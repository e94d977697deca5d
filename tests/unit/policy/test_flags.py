"""Precedence and validation of flags and environment variables."""

import pytest

from tests.support.planning import encode_list, load_policy, make_pod, run_cli, run_json_report


def test_flag_overrides_environment_variable_and_policy_file(tmp_path):
    file = tmp_path / "policy.yaml"
    file.write_text("{threshold: 3, ttl: {failed: 9d}}")
    data, env = encode_list(*(make_pod(name) for name in "abcd")), {"PODGC_POLICY": str(file)}
    assert run_json_report(data, env=env)["summary"]["delete"] == 1
    env["PODGC_THRESHOLD"] = "2"
    assert run_json_report(data, env=env)["summary"]["delete"] == 2
    summary = run_json_report(data, "--terminated-pod-gc-threshold=1", env=env)["summary"]
    assert summary["delete"] == 3
    assert summary["policy"].pop("approvalHash")
    assert summary["policy"] == {
        "source": f"{file} + --threshold",
        "hash": load_policy("{threshold: 1, ttl: {failed: 216h}}").digest,
    }
    assert summary["policy"]["hash"] != load_policy("threshold: 1").digest


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["report", "-n", ""], {}, "is empty"),
        (["report", "-l", " "], {}, "is empty"),
        (["report", "--context", ""], {}, "is empty"),
        (["report", "--policy", ""], {}, "is empty"),
        (["run"], {"PODGC_NAMESPACE": ""}, "PODGC_NAMESPACE is set but empty"),
        (["run"], {"PODGC_DRY_RUN": ""}, "PODGC_DRY_RUN is set but empty"),
        (["run"], {"PODGC_DRY_RUN": "maybe"}, "PODGC_DRY_RUN"),
        (["run"], {"PODGC_MIN_AGE": "5"}, "PODGC_MIN_AGE"),
        (["report", "-n", "a", "-n", "b"], {}, "more than once"),
        (["report", "-n", "a,b"], {}, "one namespace"),
        (["report", "-n", "a", "-A"], {}, "mutually exclusive"),
        (["report", "--now", "2027-01-02"], {}, "RFC 3339"),
        (["run", "--qps", "nan"], {}, "requests per second"),
        (["run", "--listen", "8080"], {}, "HOST:PORT"),
        (["run", "--policy", "absent.yaml"], {}, "No such file"),
        (["sweep", "--yes"], {}, "explicit scope"),
        (["sweep", "-A"], {}, "no terminal"),
        (["explain", "name"], {}, "NAMESPACE/POD"),
    ],
)
def test_usage_error_exits_2_before_connecting(args, env, message):
    result = run_cli(*args, env=env)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
