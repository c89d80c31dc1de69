import msgspec
import pytest

from fleet.providers.json_api import repair_json


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b'["a\\ud800b", "\\udc00", "\\ud83d\\ude00", "\\\\ud800"]', ["a\ufffdb", "\ufffd", "\U0001f600", "\\ud800"]),
        (b'["a\xffb", "\xc3\xa9", "a\x00b"]', ["a\ufffdb", "é", "a b"]),
        (b'[NaN, -Infinity, Infinity, "say \\"NaN\\", NaN"]', [None, None, None, 'say "NaN", NaN']),
        (b'{"a": NaN, "huge": 1e999, "b": 0.5}\x00', {"a": None, "huge": None, "b": 0.5}),
    ],
)
def test_flawed_json_is_repaired(written, read):
    assert msgspec.json.decode(repair_json(bytearray(written))) == read


@pytest.mark.parametrize("body", [b"[12:00] loss NaN \xff", b'{"cut": "short', b'{"a": NaN}\n{"a": 1}\n', b""])
def test_what_is_not_json_is_left_alone(body):
    assert repair_json(bytearray(body)) == body


def test_valid_json_is_not_copied():
    body = bytearray('{"name": "é\\u0000", "size": 1e999}'.encode())
    assert repair_json(body) is body
