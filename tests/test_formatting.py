"""Markdown tables, read back by a real Markdown parser."""

import random

import pytest
from markdown_it import MarkdownIt

from llm_foundry.shared.utils.formatting import Markdown, format_markdown_table

PARTS = [*"\\`*_[]()<>|&~$#!:-. \n\taé1", "**", "<b>", "&amp;", "[a](b)", "https://a.b", "\\|"]


def cells(table):
    """Return each cell as its spans' kinds and texts."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table)
    return [[(span.type, span.content) for span in each.children] for each in tokens if each.type == "inline"]


@pytest.mark.parametrize("pad", [False, True])
def test_any_text_in_a_table_stays_text_in_its_own_cell(pad):
    rng = random.Random(0)
    rows = [["".join(rng.choices(PARTS, k=rng.randint(1, 8))) for _ in range(3)] for _ in range(300)]
    texts = [" ".join(text.split()) for row in rows for text in row]
    assert cells(format_markdown_table(rows[0], rows[1:], pad)) == [[("text", text)] * bool(text) for text in texts]


def test_only_cells_marked_as_markdown_are_read_as_markup():
    found = cells(format_markdown_table(["a", "b"], [[Markdown("`x`"), "`x`"]]))
    assert found[2:] == [[("code_inline", "x")], [("text", "`x`")]]
