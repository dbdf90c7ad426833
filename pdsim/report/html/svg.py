"""SVG elements. Every string that is not already markup is escaped here."""

from importlib.resources import files
from textwrap import wrap

from markupsafe import Markup, escape

from pdsim.report.text import printable

CHARACTER_WIDTH = 7.3  # of the 12 px monospaced text, in which whatever must fit is set
LINE_HEIGHT = 16
COLOURS = 8  # the classes c0, c1 and so on


def clip(text: object, length: int = 400) -> str:
    shown = printable(str(text)[: length + 1])
    # XML has no place for these two, even escaped.
    shown = shown.replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
    return shown if len(shown) <= length else shown[: length - 1] + "…"


def element(tag: str, style: str, *children: str, tip: str = "", **attributes: object) -> Markup:
    """`style` is its classes, and `tip` shows under the pointer."""
    pairs = "".join(
        f' {name.replace("_", "-")}="{escape(_short(value))}"'
        for name, value in {"class": style, **attributes}.items()
        if value != ""
    )
    inside = [element("title", "", tip), *children] if tip else children
    body = "".join(each if isinstance(each, Markup) else escape(clip(each)) for each in inside)
    return Markup(f"<{tag}{pairs}>{body}</{tag}>" if body else f"<{tag}{pairs}/>")


def text(x: float, y: float, words: str, style: str = "") -> Markup:
    return element("text", style, words, x=x, y=y)


def line(x1: float, y1: float, x2: float, y2: float, style: str, tip: str = "") -> Markup:
    return element("line", style, tip=tip, x1=x1, y1=y1, x2=x2, y2=y2)


def rect(x: float, y: float, width: float, height: float, style: str, tip: str = "") -> Markup:
    return element("rect", style, tip=tip, x=x, y=y, width=max(0, width), height=max(0, height))


def arrowhead(x: float, y: float, degrees: float, style: str) -> Markup:
    where = f"translate({x:.1f} {y:.1f}) rotate({degrees:.0f})"
    return element("path", style, d="M0 0l-9 4v-8z", transform=where)


def points(pairs: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)


def fitted(words: str, width: float, most_lines: int) -> list[str]:
    columns = max(8, int(width / CHARACTER_WIDTH))
    return wrap(clip(words), columns, max_lines=most_lines, placeholder="…", break_on_hyphens=False)


class Figure:
    def __init__(self, width: float, height: float, label: str, parts: list[Markup]) -> None:
        self.width, self.height, self.label, self.parts = width, height, label, parts

    def __html__(self) -> Markup:
        box = f"0 0 {self.width:.0f} {self.height:.0f}"
        label, width = clip(self.label), round(self.width)
        return element(
            "svg", "figure", *self.parts, viewBox=box, width=width, role="img", aria_label=label
        )


def picture(title: str, subtitle: str, figures: list[Figure]) -> str:
    """An SVG file of its own, with the figures one under another."""
    margin, width = 20, max([600, *(figure.width for figure in figures)])
    parts, y = [text(margin, 34, clip(title, 100), "heading")], 56.0
    for words in fitted(subtitle, width, 3):
        parts.append(text(margin, y, words, "mono muted"))
        y += LINE_HEIGHT
    for figure in figures:
        parts.append(element("g", "", *figure.parts, transform=f"translate({margin} {y + 6:.0f})"))
        y += figure.height + 16
    size = {"width": round(width + 2 * margin), "height": round(y + 4)}
    style = Markup(f"<style>{resource('figure.css')}</style>")
    backdrop = element("rect", "backdrop", rx=8, width="100%", height="100%")
    box = f"0 0 {size['width']} {size['height']}"
    names = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": box}
    return f"{element('svg', 'figure', style, backdrop, *parts, tip='', **names, **size)}\n"


def resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def number(value: float | None) -> str:
    """About three significant digits."""
    if value is None:
        return "-"
    value = round(value, 3)
    digits = 0 if abs(value) >= 1000 or not value else 1 if abs(value) >= 100 else 2
    return f"{value:,.{digits + (0 < abs(value) < 1)}f}"


def _short(value: object) -> object:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else value
