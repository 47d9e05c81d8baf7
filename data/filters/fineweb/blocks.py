"""Faster forms of datatrove's blocks, which take the same arguments.

They decide as their stock namesakes do, with exceptions: the filters take a line of white space for an empty one and
judge the text after `WordSplitter.repair`, and `PIIFormatter` finds addresses by our own rules.

`stock_blank_lines=True` restores the stock treatment of such lines. `PIIFormatter` masks nothing but addresses.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from datatrove.data import Document
from datatrove.pipeline import filters, formatters

from llm_foundry.data.filters.fineweb import rules
from llm_foundry.data.filters.fineweb.measures import Measures
from llm_foundry.data.filters.fineweb.mojibake import REPAIRS_ONLY, could_need_repair
from llm_foundry.data.filters.personal.masking import Masker
from llm_foundry.data.filters.words.splitters import get_word_splitter

FilterResult = bool | tuple[bool, str]


class _FilterMixin:
    language: Any
    _list_rules: ClassVar[Callable[[Any], Iterator[rules.Rule]]]

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        if isinstance(self.language, str):
            self.language = get_word_splitter(self.language)

    def filter(self, doc: Document) -> FilterResult:
        rejection = rules.find_rejection(Measures(doc.text, self.language), self._list_rules())
        return (False, rejection.reason) if rejection else True


class GopherRepetitionFilter(_FilterMixin, filters.GopherRepetitionFilter):
    """Gopher's repetition rules. Hashes clear most n-gram rules, and only what they leave is compared as text."""

    _list_rules = rules.list_repetition_rules


class FineWebQualityFilter(_FilterMixin, filters.FineWebQualityFilter):
    """FineWeb's rules on lines."""

    _list_rules = rules.list_line_rules


class GopherQualityFilter(_FilterMixin, filters.GopherQualityFilter):
    """Gopher's rules on length, symbols and stop words, computed with arrays."""

    _list_rules = rules.list_word_rules


class FTFYFormatter(formatters.FTFYFormatter):
    """Repairs broken Unicode, and passes quickly over a text that needs no repair."""

    def format(self, text: str) -> str:
        restyles = any(getattr(self.config, name) for name in REPAIRS_ONLY)
        return str(super().format(text)) if restyles or could_need_repair(text) else text


class PIIFormatter(formatters.PIIFormatter):
    """Replaces e-mail and IP addresses. Unlike the stock block, it starts its placeholders anew in each text."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._masker = Masker(["emails"] * self.remove_emails + ["ips"] * self.remove_ips, stock=self)

    def format(self, text: str) -> str:
        return self._masker.mask(text)[0]
