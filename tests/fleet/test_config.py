import pytest

from fleet.config import FileError, read_provider_file, save_entries
from fleet.models import Provider
from fleet.polling.engine import online_adapter
from tests.support.ports import free_port

PORT = free_port()
GOOD = f'[providers.hpc]\nkind = "slurm"\nurl = "http://127.0.0.1:{PORT}"\nuser = "gpudeck"\ntoken = "planted"\n'


@pytest.fixture
def apply(db, tmp_path):
    def run(content):
        (path := tmp_path / "providers.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return save_entries(read_provider_file(path))

    return run


@pytest.mark.parametrize(
    "content",
    [
        GOOD.replace("\n", "\r\n").encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        GOOD.replace(f':{PORT}"', f':{PORT}/"'),
        GOOD.replace('"planted"', '"""planted\n"""'),
        GOOD.replace('"slurm"', '"Slurm"'),
    ],
    ids=["UTF-8 with a mark", "UTF-16", "a last slash", "a line break", "capitals"],
)
def test_files_as_people_save_them(apply, content):
    assert (apply(GOOD), apply(content)) == ({"hpc": "created"}, {"hpc": "unchanged"})


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (GOOD + "intervall = 5", "providers.hpc.intervall: Unknown setting. Did you mean 'interval'?"),
        (GOOD + "read-only = true", "Did you mean 'read_only'?"),
        (GOOD.replace("kind", "knid"), "providers.hpc.knid: Unknown setting. Did you mean 'kind'?"),
        (GOOD.replace('"slurm"', '"slrum"'), "Did you mean 'slurm'?"),
        (GOOD.replace("providers.", "provider."), "Did you mean 'providers'?"),
        (GOOD.replace('"planted"', '{ flie = "t" }'), "Did you mean 'file'?"),
        (GOOD.replace('"planted"', '{ file = "absent.jwt" }'), "There is no file at"),
        (GOOD.replace('"planted"', "\u201cplanted\u201d"), "straight quotes"),
        (GOOD.replace("http://", ""), "must start with http"),
        (GOOD.replace("http://", "http://me:planted@"), "must not hold a user name"),
        (GOOD.replace('token = "planted"', ""), "token: slurmrestd needs this too"),
        (GOOD + "interval = 0", "from 1 to 86,400"),
        (GOOD + "interval = true", "whole number"),
        (GOOD + 'command_prefix = "sudo -u slurm"', "list of words"),
        (GOOD + 'ssh = "-oProxyCommand=x"', "not valid here"),
        (GOOD.replace("hpc", '"a/b"'), "letters, digits"),
        ("", "defines no provider"),
        (GOOD.encode() + b"# caf\xe9", "Line 6 is not UTF-8"),
        (GOOD.encode("utf-8-sig") + b"#\xe9", "Line 6 is not UTF-8"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) or "\n" in value else value,  # the port varies
)
def test_a_mistake_is_named_and_nothing_is_saved(apply, content, said):
    with pytest.raises(FileError) as caught:
        apply(content)
    assert said in str(caught.value) and "planted" not in str(caught.value)
    assert not Provider.objects.exists()


def test_all_or_nothing_and_others_are_left_alone(apply):
    apply(GOOD.replace("hpc", "other"))
    Provider.objects.update(kind="plugged-in")
    with pytest.raises(FileError, match="another name"):
        apply(GOOD + GOOD.replace("hpc", "other"))
    assert Provider.objects.count() == 1
    assert apply(GOOD) == {"hpc": "created"} and Provider.objects.count() == 2


def test_secrets_are_encrypted_and_files_are_found_beside_the_toml(apply, tmp_path):
    apply(GOOD)
    assert "planted" not in str(list(Provider.objects.values()))
    (tmp_path / "slurm.jwt").write_text("from-file\n")
    assert apply(GOOD.replace('"planted"', '{ file = "slurm.jwt" }')) == {"hpc": "updated"}
    assert online_adapter(Provider.objects.get(), 1).cluster.rest.token() == "from-file"


def test_a_program_given_by_a_relative_path_is_found_beside_the_toml(apply, tmp_path):
    (tmp_path / "wrap").touch()
    apply(GOOD + 'command_prefix = ["./wrap", "./argument"]')
    assert Provider.objects.get().settings["command_prefix"] == [str(tmp_path / "wrap"), "./argument"]
