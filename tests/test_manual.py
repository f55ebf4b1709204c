"""The manual links only to what is there, and shows only names and commands that exist."""

import inspect
import re
from itertools import takewhile
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

import wardsum as ws
from wardsum.cli.main import app

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def code(page):
    spans = [span for _, span in re.findall(r"(`+)(.+?)\1", prose(page), re.DOTALL)]
    blocks = FENCED.findall(page.read_text("utf-8"))
    return [span.replace("\n", " ") for span in spans] + "\n".join(blocks).splitlines()


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in found if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def is_public(dotted):
    name, *attributes = dotted.split(".")
    if name not in ws.__all__:
        return False
    return not attributes or hasattr(getattr(ws, name), attributes[0])


def is_command(line, command):
    """Whether the words name a command, and the options among them are that command's."""
    words = list(takewhile(lambda word: word not in ("#", "&&", "|", ">"), line.split()))
    while words and hasattr(command, "commands") and words[0][0].islower():
        command = command.commands.get(words.pop(0))
    if command is None:
        return False
    options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
    return {word for word in words if word.startswith("--")} <= {"--help", *options}


@each_page
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(DOCS) <= listed


@each_page
def test_python_names_exist(page):
    shown = re.findall(r"\bws\.(\w+(?:\.\w+)?)", page.read_text("utf-8"))
    assert [name for name in shown if not is_public(name)] == []


def test_commands_and_their_options_exist():
    command = typer.main.get_command(app)
    # In a compose command, the first `wardsum` is the service's name.
    pattern = re.compile(r"(?:^|&& |exec (?:-T )?\S+ )wardsum (?!rm |wardsum )(?=(.+))")
    shown = [found for page in PAGES for line in code(page) for found in pattern.findall(line)]
    assert len(shown) > 50
    assert [line for line in shown if not is_command(line, command)] == []


def arguments(public):
    if inspect.isclass(public) and issubclass(public, BaseModel):
        # A method's other fields are the planner's to fill in.
        planned = {"kind", "name", "rounds"} if "kind" in public.model_fields else set()
        return set(public.model_fields) - planned
    return set(inspect.signature(public).parameters)


def test_every_public_name_explains_its_arguments():
    names = {name: getattr(ws, name) for name in ws.__all__ if name != "models"}
    names |= {name: getattr(ws.models, name) for name in ws.models.__all__ if name != "Inputs"}
    unexplained = [
        f"{name}({argument}=)"
        for name, public in names.items()
        for argument in arguments(public)
        if not re.search(rf"^\s+(\w+, )*{argument}(, \w+)*:", public.__doc__ or "", re.MULTILINE)
    ]
    assert unexplained == []
    assert all(public.__doc__ for public in names.values())
