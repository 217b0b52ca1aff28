"""The manual's links resolve, its commands exist, and its Python blocks run."""

import re
import shutil
import textwrap
from pathlib import Path

import pytest
import typer

import mtdist
from mtdist.cli import app

ROOT = Path(__file__).parent.parent
PATTERNS = ["*.md", "docs/**/*.md", "deploy/**/*.md", "examples/*.md"]
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
CODE_BLOCK = re.compile(r"^ *```(.*?)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PROGRAM = typer.main.get_command(app)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read_page(page):
    return page.read_text(encoding="utf-8")


def read_prose(page):
    return CODE_BLOCK.sub("", read_page(page))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_relative_links(page):
    """Return the target and the anchor of each link that is not a URL."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def list_code_lines(page):
    """Return the lines of a page's code blocks, and its inline code."""
    blocks = "".join(code for _, code in CODE_BLOCK.findall(read_page(page)))
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]
    return blocks.replace("\\\n", " ").splitlines() + spans


def list_python_blocks(page):
    """Return the page's Python blocks, padded so that a traceback has the page's line numbers."""
    text = read_page(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in CODE_BLOCK.finditer(text)
        if block[1] in ("python", "py")
    ]


def iterate_commands(command=PROGRAM, name="mtdist"):
    if not hasattr(command, "commands"):
        yield name
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from iterate_commands(subcommand, f"{name} {word}")


def find_unknown_arguments(arguments):
    command, tokens = PROGRAM, arguments.split()
    while hasattr(command, "commands") and tokens and re.fullmatch("[a-z][a-z-]*", tokens[0]):
        if tokens[0] not in command.commands:
            return tokens[:1]
        command = command.commands[tokens.pop(0)]
    known = {name for option in command.params for name in option.opts + option.secondary_opts}
    return sorted(set(re.findall(r"--[a-z][\w-]*", arguments)) - known - {"--help"})


@pytest.fixture(scope="module")
def working_directory(labelled_cohort, tmp_path_factory):
    """The directory in which all Python blocks run. docs/development.md lists its contents."""
    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(labelled_cohort.images, directory / "scans")
    shutil.copytree(labelled_cohort.cohort, directory / "cohort")
    for table in (labelled_cohort.manifest, labelled_cohort.truth, labelled_cohort.scans):
        shutil.copy(table, directory)
    mtdist.score(directory / "cohort")
    return directory


@parametrize_pages([page for page in PAGES if list_python_blocks(page)])
def test_python_blocks_run(page, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    namespace = {"__name__": "__main__"}
    for block in list_python_blocks(page):
        exec(compile(block, page, "exec"), namespace)


@parametrize_pages(PAGES)
def test_relative_links_resolve(page):
    for target, anchor in list_relative_links(page):
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), target


@parametrize_pages(PAGES)
def test_commands_and_options_exist(page):
    for line in list_code_lines(page):
        for arguments in re.findall(r"(?:^ *|&& |bin/)mtdist ([^#&]*)", line):
            assert find_unknown_arguments(arguments) == [], line


def test_find_unknown_arguments_reports_typos():
    assert find_unknown_arguments("library biuld lib") == ["biuld"]
    assert find_unknown_arguments("run a --cohort c [--no-report] [--modle FILE]") == ["--modle"]


def test_commands_page_lists_every_command():
    text = read_page(ROOT / "docs" / "commands.md")
    assert [name for name in iterate_commands() if f"`{name} " not in text] == []


def test_python_page_lists_every_export():
    text = read_page(ROOT / "docs" / "python.md")
    assert [name for name in mtdist.__all__ if f"`{name}`" not in text] == []


def test_index_lists_every_page():
    index = ROOT / "docs" / "index.md"
    targets = {target for target, _ in list_relative_links(index)}
    assert set(PAGES) - targets == {index}


def test_examples_page_lists_every_script():
    targets = {target for target, _ in list_relative_links(ROOT / "examples" / "README.md")}
    assert set(ROOT.glob("examples/*.py")) - targets == set()
