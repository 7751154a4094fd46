"""HTML in which any plain string is escaped, so that users' text can only ever be text."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from math import floor, log10

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The browser sets the letters, since it has fonts for every script. The salt makes the bytes repeat.
PICTURE_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pca_gpu", "font.sans-serif": ["DejaVu Sans", "Verdana"]}
FIXED_TITLES = {"axes.titley": 1.0}  # else each drawing measures every tick label, to keep the title clear of them
LEAST_SHARE = 1e-9  # that is more than rounding


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    opening = name + "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{opening}>" if name == "img" else f"<{opening}>{inside}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[bool]) -> Html:
    def line(kind: str, cells: Sequence[object]) -> Html:
        classes = ("number" if is_number else "text" for is_number in numeric)
        return tag("tr", *(tag(kind, cell, class_=name) for cell, name in zip(cells, classes, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", headings)), body), class_="scroll")


def figure(draw: Callable[[Axes], object], size: tuple[float, float], name: str, caption: str) -> Html:
    with style.context(["default", PICTURE_STYLE, FIXED_TITLES]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        canvas = Figure(size, layout="constrained")
        drawing = io.BytesIO()
        draw(canvas.add_subplot())
        canvas.savefig(drawing, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    picture = tag("img", src="data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode(), alt=name)
    return tag("figure", picture, tag("figcaption", tag("b", name + ". "), caption))


def section(heading: str, *parts: Html) -> Html:
    return tag("section", tag("h2", heading), *parts)


def pair(*parts: Html) -> Html:
    return tag("div", *parts, class_="pair")


def percent(share: float) -> str:
    """A share with one decimal, or as many as tell it from nothing and from all."""
    margin = min(share, 1 - share)
    decimals = max(1, -floor(log10(100 * margin))) if margin > LEAST_SHARE else 1
    return f"{share:.{decimals}%}"


def document(title: str, parts: Iterable[Html]) -> str:
    sheet = files(__package__).joinpath("style.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', title)}\n<style>\n{sheet}</style>\n</head>\n{tag('body', tag('h1', title), *parts)}\n</html>\n"
    )
