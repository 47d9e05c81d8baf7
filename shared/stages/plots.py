"""A stage's plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llm_foundry.shared.stages.output_dir import OutputDir


@contextmanager
def save_figure(folder: OutputDir, name: str, size: tuple[float, float] = (8, 4), panels: int = 1) -> Iterator[Any]:
    """Yield matplotlib's axes, or several side by side, and save them as a PNG file. It needs no display."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        canvas = Figure(size, dpi=120, layout="constrained")
        yield (axes := canvas.subplots(1, panels, sharey=True))
        if panels == 1 and axes.get_xscale() == "log":  # its labels are formulas, which would show as their source
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.xaxis.set_minor_formatter("")
        with folder.create(name) as file:
            canvas.savefig(file, format="png", metadata={"Software": None})
