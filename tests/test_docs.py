"""The links and commands of every Markdown page, and the pages that code and templates send their readers to."""

import doctest
import re
import shlex
from functools import cache
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from llm_foundry.shared.dispatcher import DOMAINS, find_scripts
from llm_foundry.tools.pipeline.scripts import Script
from llm_foundry.tools.submit import split_argv

from helpers import ROOT, main

FOLDERS = [ROOT / name for name in (*DOMAINS, "shared", "docs")]
PAGES = sorted({*ROOT.glob("*.md"), *(path for folder in FOLDERS for path in folder.rglob("*.md"))})


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def code_blocks(page, language):
    return [token.content for token in parsed(page) if token.type == "fence" and token.info == language]


def anchors(page):
    """As GitHub makes them from headings."""
    found, tokens = set(), parsed(page)
    for place in (place for place, token in enumerate(tokens) if token.type == "heading_open"):
        title = "".join(part.content for part in tokens[place + 1].children)
        name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        found.add(next(each for n in range(len(found) + 1) if (each := f"{name}-{n}" if n else name) not in found))
    return found


def broken_links(page):
    for part in (part for token in parsed(page) for part in token.children or ()):
        if (link := part.attrGet("href") or part.attrGet("src")) and not (url := urlsplit(link)).scheme:
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
                yield link


def test_a_missing_page_picture_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    links = "[a](#the-runpy-step) [b](a.md#the-runpy-step-1) [c](#step) [d](b.md) ![e](e.png) `[f](code)`"
    page.write_text("# The `run.py` step\n" * 2 + links)
    assert list(broken_links(page)) == ["#step", "b.md", "e.png"]


def test_every_relative_link_and_anchor_resolves():
    assert len(PAGES) > 30
    assert [f"{page.relative_to(ROOT)}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_the_pages_that_code_names_exist():
    kinds = (".py", ".sh", ".sbatch", ".toml", ".conf", ".sub")
    files = [path for folder in FOLDERS for path in folder.rglob("*") if path.suffix in kinds]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).is_file()] == []


def test_every_command_is_one_that_its_script_takes(monkeypatch):
    """Except those with a gap, and the HOWTO's steps, which have variables and tests of their own."""
    monkeypatch.chdir(ROOT)
    files = [*PAGES, *(path for folder in FOLDERS for path in [*folder.rglob("*.sbatch"), *folder.glob("*/*.toml")])]
    text = "\n".join(path.read_text("utf-8") for path in files if path.name != "HOWTO.md")
    text += "".join(code_blocks(ROOT / "HOWTO.md", "console"))
    by_path = r"(?:python|torchrun|sbatch)(?: --\S+| \d)* (\S+\.(?:py|sbatch))"
    scripts = find_scripts()
    names = "|".join([*map(" ".join, scripts), r"\w+"])
    start = rf"^[#$ ]*(?:{by_path}|foundry ({names})) (.*)"
    commands = re.findall(start, re.sub(r"\\\n#?", " ", text), re.MULTILINE)
    assert len(commands) > 80
    for name, word, rest in commands:
        if name.endswith(".sbatch"):
            name = re.search(r"foundry-job \w+ (\S+\.py)", (ROOT / name).read_text())[1]
        script = Script(name or scripts[tuple(word.split())].relative_to(ROOT).as_posix())
        words = shlex.split(rest, comments=True)
        if word == "submit":
            own, words = split_argv(script.parser(), words)
            target = script.parser().parse(own).target
            script = None if target == "my_script.py" else Script.find(target)
        if script and not {"…", "...", "run.toml"} & set(words):
            script.parser().parse(words)


def test_python_sessions_print_what_the_pages_show():
    sessions = [(page, block) for page in PAGES for block in code_blocks(page, "pycon")]
    assert sessions
    for page, block in sessions:
        result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(block, {}, page.name, str(page), 0))
        assert result.attempted and not result.failed


if __name__ == "__main__":
    main(__file__)
