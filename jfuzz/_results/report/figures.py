"""What the plots share. Text takes its colour from the matplotlib style in force."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

try:
    import matplotlib
    import matplotlib.style
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error

RED, BLUE, GREY = "#e5534b", "#3b8ede", "#8c8c8c"  # Legible on white and on black.
WIDTH = 9.5  # Inches.


class ShownOnce(Figure):
    """A notebook shows every new figure and also a cell's value, which would make two copies."""

    def _repr_mimebundle_(self, **options: Any) -> None:
        if "inline" in matplotlib.get_backend():
            from matplotlib import pyplot

            pyplot.close(self)


def shown(draw: Callable[[Figure], None], title: str = "") -> Figure:
    """A figure that pyplot knows of, so `plt.show()` and notebooks display it."""
    from matplotlib import pyplot

    figure = pyplot.figure(FigureClass=ShownOnce, layout="constrained")
    if title:
        figure.suptitle(literal(title, 100), fontsize=11)
    try:
        draw(figure)
    except BaseException:
        pyplot.close(figure)
        raise
    return figure


def png(draw: Callable[[Figure], None], dark: bool) -> bytes:
    """A picture with a clear background, drawn without touching pyplot's state."""
    with matplotlib.style.context(["default", "dark_background"] if dark else "default"):
        figure, stream = Figure(layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(stream, format="png", dpi=150, transparent=True)
    return stream.getvalue()


def literal(text: str, longest: int = 60) -> str:
    """`text` for a label: cut in the middle if it is long, and never read as mathtext."""
    if len(text) > longest:
        text = f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"
    return text.replace("$", r"\$")


def tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize=10)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def say(axes: Axes, message: str) -> None:
    """Puts a message where there is nothing to draw."""
    axes.text(0.5, 0.5, message, ha="center", va="center", color=GREY, transform=axes.transAxes)
    axes.set_axis_off()
