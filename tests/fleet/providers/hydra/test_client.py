import pytest

from fleet.providers.hydra.client import public_address, redact
from fleet.providers.hydra.schemas import Source


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("huggingface://Qwen/Qwen3-8B", "huggingface://Qwen/Qwen3-8B"),
        ("s3://key:se/cr@et@bucket/a", "s3://…@bucket/a"),
        ("https://token@git.example.org/a.git", "https://…@git.example.org/a.git"),
        ("user:secret@git.example.org:a.git", "…@git.example.org:a.git"),
        ("https://u:se?cret@host/a", "https://…@?…"),
        ("https://host/a?user=a@b&key=secret", "https://…@?…"),
        ("https://host/a#secret", "https://host/a?…"),
    ],
)
def test_credentials_in_an_address(address, shown):
    assert public_address(address) == shown


def test_a_secret_is_redacted_as_json_quotes_it():
    assert (
        redact(r'{"password": "pa\"ss\\word"}', Source(uri="https://me:pa%22ss%5Cword@host/a")) == '{"password": "…"}'
    )


def test_a_secret_is_redacted_as_it_was_decoded_and_short_values_are_not():
    source = Source(uri="https://me:pass%2Fword@host/a?download=true")
    assert redact("login with pass/word: true", source) == "login with …: true"
