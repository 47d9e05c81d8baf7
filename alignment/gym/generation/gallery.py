"""Prints the gallery of tasks.

python -m llm_foundry.alignment.gym.generation.gallery > docs/gym-gallery.md
"""

import importlib
from collections.abc import Iterator

from llm_foundry.alignment.gym.constraints import CONSTRAINTS
from llm_foundry.alignment.gym.generation.items import ItemConfig, make_item
from llm_foundry.alignment.gym.languages import load_language
from llm_foundry.alignment.gym.making.drawing import TaskResources
from llm_foundry.alignment.gym.tasks import FAMILIES, TASK_NAMES
from llm_foundry.shared.answers.maths import MathAnswer
from llm_foundry.shared.utils.formatting import Markdown, format_markdown_table

_LANGUAGE = "eng_Latn"
_RESOURCES = TaskResources(
    bank=[("A crate holds 12 bottles. How many do 7 crates hold?", MathAnswer("84"))], haystack_tokens=30
)
_INTRODUCTION = """# The gym's tasks

Here is one problem of each of [the gym's](gym.md) {count} tasks, in English and at the lowest difficulty. The
haystacks are shortened, and the closing "{bare}" is left out. `--task` takes the name of a task or of a
family. To see other languages and difficulties, generate some:

```sh
python alignment/gym/generate.py --language pt --task logic --difficulty 4 --count 6 --format json --output examples
```

The wordings are model-written. To generate this page, run `{command}`."""


def render_gallery() -> str:
    return "\n\n".join(_render_paragraphs()) + "\n"


def _render_paragraphs() -> Iterator[str]:
    bare = load_language(_LANGUAGE).say("replies.bare")
    yield _INTRODUCTION.format(count=len(TASK_NAMES), bare=bare, command=(__doc__ or "").splitlines()[-1])
    for family, names in FAMILIES.items():
        yield f"## `{family}`"
        yield importlib.import_module(f"llm_foundry.alignment.gym.tasks.{family}").__doc__ or ""
        rows = (make_item(ItemConfig(_LANGUAGE, [name], [1], resources=_RESOURCES), seed=0, index=0) for name in names)
        yield from _render_examples([(r["task"], r["prompt"].removesuffix(bare).rstrip(), r["solution"]) for r in rows])
    yield "## Constraints of the `instructions` task"
    yield format_markdown_table(
        ["Name", "What it asks for", "Arguments"],
        (
            [_code(name), (kind.__doc__ or "").split(". ")[0].removesuffix("."), _code(*kind.__match_args__)]  # type: ignore[attr-defined]
            for name, kind in CONSTRAINTS.items()
        ),
    )


def _render_examples(examples: list[tuple[str, str, str]]) -> Iterator[str]:
    """Those of one line share a table, and each of the others gets a block."""
    short = [example for example in examples if "\n" not in "".join(example)]
    if short:
        yield format_markdown_table(["Task", "Question", "Solution"], ([_code(name), *rest] for name, *rest in short))
    for name, question, solution in (example for example in examples if example not in short):
        yield f"`{name}`:\n\n```text\n{question}\n→ {solution}\n```"


def _code(*names: str) -> Markdown:
    return Markdown(", ".join(f"`{name}`" for name in names))


if __name__ == "__main__":
    print(render_gallery(), end="")
