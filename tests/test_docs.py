"""The docs' links lead somewhere, and their `gpudeck` commands exist."""

import re
import shlex

import pytest
import typer

from dashboard.cli.main import app
from tests.support.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
GPUDECK = typer.main.get_command(app)
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# Only where a shell expects a command: elsewhere, gpudeck is also the name of a user, a unit and a namespace.
COMMAND = re.compile(r"(?:^ *|[(;&|] *|/bin/|exec web )gpudeck +([^#;&|<>)\n]+)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def commands(page):
    blocks = [text for language, text in CODE_BLOCK.findall(page.read_text()) if language == "sh"]
    spans = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    return [line.strip() for code in blocks + spans for line in COMMAND.findall(code.replace("\\\n", " "))]


def exists(line):
    command, words = GPUDECK, shlex.split(line)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if (name := words.pop(0)) == "COMMAND":
            return True
        if (command := command.commands.get(name)) is None:
            return False
    options = {"--help"}.union(*(param.opts + param.secondary_opts for param in command.params))
    return all(word.partition("=")[0] in options for word in words if word.startswith("-"))


@each_page
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@each_page
def test_commands_and_options_exist(page):
    assert [line for line in commands(page) if not exists(line)] == []


def test_mistakes_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `heading`\n[good](#a-heading) [bad](page.md#other) ![bad](gone.png) [far](https://example.org/)\n"
        "Run `gpudeck user\nremove NAME`.\n"
        "```sh\nsystemctl start gpudeck nginx\nT=$(gpudeck token add ada --days 9)\ngpudeck jobs --yours  # all\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#other", "gone.png"]
    assert {line: exists(line) for line in commands(page)} == {
        "token add ada --days 9": True,
        "jobs --yours": False,
        "user remove NAME": False,
    }
