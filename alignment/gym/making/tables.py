"""A small table of people, which the table tasks ask about."""

from dataclasses import dataclass

from llm_foundry.alignment.gym.making.drawing import Draw
from llm_foundry.shared.utils.formatting import Markdown, format_markdown_table


@dataclass(frozen=True)
class PersonRow:
    """A row of the table."""

    name: str
    city: str
    age: int
    points: int


def draw_table(draw: Draw, *sizes: int) -> tuple[list[PersonRow], str]:
    """Return the rows, and the table in Markdown. `sizes` has the number of rows for each difficulty."""
    rng, language, size = draw.rng, draw.language, draw.level(*sizes)
    cities = rng.sample(language["words.cities"], 2 + size // 8)
    scored = zip(draw.people(size), rng.sample(range(1, 100), size), strict=True)
    rows = [PersonRow(str(person), rng.choice(cities), rng.randint(18, 79), points) for person, points in scored]
    # Unescaped, since a model reads the prompt as it stands and must answer with these very names.
    cells = ([Markdown(language.show(value)) for value in vars(row).values()] for row in rows)
    return rows, format_markdown_table(map(Markdown, language["words.columns"]), cells)
