"""A self-contained HTML page. It is built as a tree, so text cannot become markup."""

import base64
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from gptjax.report.tables import Table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 70rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin-top: 3rem; border-bottom: 2px solid #0072b2; }
h3 { margin: 2rem 0 .5rem; }
a { color: #0072b2; }
nav a { display: inline-block; margin-right: 1.5rem; }
img { max-width: 100%; max-height: 62rem; }
summary { cursor: pointer; color: #0072b2; margin: .5rem 0; }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .75rem; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #ddd; }
th { border-bottom: 2px solid #1c1c1c; }
th:first-child, td:first-child { text-align: left; }
tbody tr:hover { background: #f0f7fb; }
.scroll { overflow-x: auto; margin-bottom: .75rem; }
.note { font-size: .85rem; color: #555; margin: .2rem 0; }
.warning { background: #fff4e0; border-left: 4px solid #e69f00; padding: .5rem .75rem; white-space: pre-wrap; }
"""


def add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    child = SubElement(parent, tag, {name.strip("_").replace("_", "-"): value for name, value in attributes.items()})
    child.text = text
    return child


class Page:
    def __init__(self, title: str) -> None:
        self._root = Element("html", lang="en")
        head = add(self._root, "head")
        add(head, "meta", charset="utf-8")
        add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
        add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
        add(head, "title", title)
        add(head, "style", _STYLE)
        self.body = add(self._root, "body")
        add(self.body, "h1", title)

    def warnings(self, texts: Sequence[str]) -> None:
        for text in texts:
            add(self.body, "p", text, class_="warning")

    def bullets(self, heading: str, texts: Sequence[str]) -> None:
        add(self.body, "h3", heading)
        items = add(self.body, "ul")
        for text in texts:
            add(items, "li", text)

    def folded(self, summary: str) -> Element:
        details = add(self.body, "details")
        add(details, "summary", summary)
        return details

    def table(self, table: Table, *, folded: bool = False) -> None:
        if not folded:
            add(self.body, "h3", table.title)
        parent = self.folded(table.title) if folded else self.body
        grid = add(add(parent, "div", class_="scroll"), "table")
        head, body = add(add(grid, "thead"), "tr"), add(grid, "tbody")
        for header in table.headers:
            add(head, "th", header, scope="col")
        for row in table.rows:
            line = add(body, "tr")
            for cell in row:
                add(line, "td", cell)
        for note in table.notes:
            add(parent, "p", note, class_="note")

    def picture(self, heading: str, png: bytes) -> None:
        add(self.body, "h3", heading)
        add(self.body, "img", alt=heading, src="data:image/png;base64," + base64.b64encode(png).decode())

    def __bytes__(self) -> bytes:
        return b"<!DOCTYPE html>\n" + tostring(self._root, encoding="utf-8", method="html")
