"""The 25 constraints of the instructions task, under IFEval's names and with its arguments.

On borderline replies to each of IFEval's 834 instructions they agree with lm-eval's checkers, except where the letter
to count is # or !, for which lm-eval counts a random one. These differences are deliberate, and tested:

- `existence`, `frequency` and `forbidden_words` match whole words, with the language's endings.
- `response_language` fails a reply without letters.
- `number_words` counts "it's" and "well-known" as one word each, and `capital_word_frequency` skips single letters.
- `number_sentences` also ends a sentence at a danda, and a sentence must contain a letter.
- `number_paragraphs`, `number_placeholders`, `title`, `postscript` and `repeat_prompt` need words inside or after what
  they look for.
- `nth_paragraph_first_word` allows Markdown around the word.
- `number_bullet_lists` does not take --- for a bullet, nor `number_highlighted_sections` 2 * 3 * 4 for a highlight.
- `multiple_sections` needs sections with different numbers, and words in each.
- `constrained_response` wants one option and nothing else. Generated rows ask a question, and want the right one.
- `json_format` wants an object or an array.
- `two_responses` wants two that differ in their words, with at least three words each.
- `english_capital` and `english_lowercase` work in any language with letter case.
- `no_comma` also counts other scripts' commas, and `quotation` accepts the language's own quotation marks.
"""

from typing import Any

from llm_foundry.alignment.gym.constraints import counts, framing, keywords, layout, letters
from llm_foundry.alignment.gym.constraints.base import Constraint
from llm_foundry.shared.utils.config import build
from llm_foundry.shared.utils.errors import UserError, suggest

_MODULES = (keywords, letters, counts, layout, framing)  # this order, and that within each, decides what a seed draws
CONSTRAINTS: dict[str, type[Constraint]] = {
    kind.name: kind for module in _MODULES for kind in Constraint.__subclasses__() if kind.__module__ == module.__name__
}


def parse_constraint(values: Any) -> Constraint:
    """Take a constraint's `name` and its arguments. Null ones, which IFEval's rows have, are left out."""
    name = values.get("name") if isinstance(values, dict) else None
    if not isinstance(name, str) or name not in CONSTRAINTS:
        raise UserError(f"There is no constraint '{name}'. {suggest(str(name), CONSTRAINTS)}".strip())
    return build(CONSTRAINTS[name], {key: v for key, v in values.items() if key != "name" and v is not None}, name)
