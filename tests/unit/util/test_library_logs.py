import json
import logging

from podgc.util.logging import configure_logs


def test_library_error_with_traceback_is_logged_as_one_line():
    lines = []
    configure_logs("json", lines.append)
    error = TimeoutError("SSL shutdown timed out")
    logging.getLogger("asyncio").error(
        "Future exception was never retrieved\nfuture: ...", exc_info=error
    )
    assert [(line["library"], line["cause"]) for line in map(json.loads, lines)] == [
        ("asyncio", "TimeoutError")
    ]
    assert lines[0].count("\n") == 1
