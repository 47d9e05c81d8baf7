"""Input slices: the `:0-50` that may follow any input, and selects that percentage of it."""

import os
import re
from dataclasses import dataclass
from fractions import Fraction

from llm_foundry.shared.utils.errors import UserError

_SUFFIX = re.compile(r"(.+):(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)%?")


@dataclass(frozen=True)
class Slice:
    """A range of an input's records, in percent."""

    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(100)

    @property
    def whole(self) -> bool:
        return self == Slice()

    def of(self, count: int) -> range:
        """Return the selected positions. Adjacent portions neither overlap nor leave a gap."""
        return range(round(count * self.start / 100), round(count * self.stop / 100))

    def overlaps(self, other: "Slice") -> bool:
        return self.start < other.stop and other.start < self.stop

    def identity(self) -> dict[str, str]:
        return {} if self.whole else {"portion": f"{self.start}-{self.stop}"}


def parse_slice(spec: str) -> tuple[str, Slice]:
    match = _SUFFIX.fullmatch(spec)
    if not match or os.path.exists(spec):
        return spec, Slice()
    portion = Slice(Fraction(match[2]), Fraction(match[3]))
    if not portion.start < portion.stop <= 100:
        raise UserError(f"{spec}: a portion is two rising percentages between 0 and 100, as in :0-50.")
    return match[1], portion
