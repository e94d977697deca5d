import pytest

from podgc.util.time import parse_time
from podgc.util.varint import OverlongVarintError, TruncatedVarintError, read_varint


@pytest.mark.parametrize(
    ("data", "error_type"),
    [(b"\xff" * 10 + b"\x01", OverlongVarintError), (b"\xff" * 9, TruncatedVarintError)],
)
def test_invalid_varint_raises_specific_error(data, error_type):
    with pytest.raises(error_type):
        read_varint(data, 0)
    with pytest.raises(error_type):
        parse_time(b"\x08" + data)
