"""Reading the file of people as spreadsheets save it."""

import pytest

from dashboard.people.onboarding import files
from fleet.actions.targets import Invalid
from fleet.models import Provider

HPC, CLOUD = Provider(pk=1, name="hpc"), Provider(pk=2, name="cloud")
PLAIN = 'username,email,name\nalice,alice@uni.example,"Müller, Zoë"\n007,bond@uni.example,\n'
PEOPLE = [("alice", "alice@uni.example", "Müller, Zoë"), ("007", "bond@uni.example", "")]
TABS = "username\temail\tname\r\nalice\talice@uni.example\tMüller, Zoë\r\n007\tbond@uni.example\r\n"


def read(data, providers=(HPC,)):
    return files.read(files.decode(data if isinstance(data, bytes) else data.encode()), providers, None)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.rstrip(),
        TABS.encode("utf-16"),
        b"\xfe\xff" + TABS.encode("utf-16-be"),
        "sep=;\r\nUser Name;E-Mail;Name\r\nalice;alice@uni.example;Müller, Zoë\r\n;;\r\n007;bond@uni.example;;;\r\n",
        'Staff,,\n\n NAME , "e-mail",LOGIN\n"Müller, Zoë", alice@uni.example ,\xa0alice\n\n,bond@uni.example,007',
        '"email","user","first_name"\n"alice@uni.example","alice","Müller, Zoë"\n"bond@uni.example","007",""\n',
    ],
)
def test_each_way_of_saving_gives_the_same_people(data):
    entries = read(data).entries
    assert [(it.name, it.email, it.first_name) for it in entries] == PEOPLE
    assert [(it.provider, it.fault, it.left_out) for it in entries] == [(HPC, "", "")] * 2


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (PLAIN.encode("cp1252"), "not UTF-8 text"),
        (b"PK\x03\x04\x14\x00\x06\x00\xb2\x9a", "not UTF-8 text"),
        ("username\nalice\n".encode("utf-16-le"), "NUL characters"),
        ("alice,alice@uni.example\n", "no header with a column “username”"),
        ("username,email\n\n", "nobody below it"),
        ("user,login\na,b\n", "Line 1: the columns “user” and “login” mean the same"),
        ('username,name\nalice,"Zoë\nbob,"Bob"\n', "Line 2 cannot be read"),
        ('username,name\nalice,Zoë\nbob,"Bob\n', "Line 3 cannot be read"),
        pytest.param("username\n" + "a\n" * files.MAX_LINES, "20,000 lines at most", id="long"),
        pytest.param(b"a" * (files.MAX_BYTES + 1), "1 MB", id="large"),
        pytest.param("a" * 200_000, "no header", id="wide"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(data, why):
    with pytest.raises(Invalid, match=why):
        read(data)


@pytest.mark.parametrize(
    "data",
    [
        "username\nalice\n",
        '"user name"\n"alice"\n',
        "Room, floor;Login;Hours, in all\n1, top;alice;2,5\n",
        '"Room; floor",login\n"1; top",alice\n',
        "Owner's 'room'\tlogin\n1\talice\n",
    ],
)
def test_punctuation_in_a_title_is_no_delimiter_and_one_column_needs_none(data):
    assert [(it.name, it.fault) for it in read(data).entries] == [("alice", "")]


def test_lines_are_those_of_the_file():
    entries = read('Title\nusername,name\n\nalice,"two\nlines"\nbob,Bob,Builder\n').entries
    assert [(it.line, it.fault[:24]) for it in entries] == [(4, ""), (6, "It has more cells than t")]


def test_slurms_account_column_is_not_taken_for_an_account_here():
    roster = read("User|Account\nalice|vision\nbob|vision\n")
    assert [(it.name, it.account) for it in roster.entries] == [("alice", ""), ("bob", "")]
    assert roster.notices == ["These columns are not read: Account."]


def test_with_several_providers_each_row_needs_one():
    with pytest.raises(Invalid, match="no column “provider”"):
        read(PLAIN, [HPC, CLOUD])
    entries = read("provider,name\nCloud,a\nhcp,b\n,c\n", [HPC, CLOUD]).entries
    assert [(it.provider, it.fault.partition(".")[0]) for it in entries] == [
        (CLOUD, ""),
        (None, "There is no provider “hcp”"),
        (None, "It names no provider"),
    ]
