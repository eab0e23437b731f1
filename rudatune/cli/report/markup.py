"""HTML in which a plain string is always text."""

from __future__ import annotations

import html
from collections.abc import Iterable

from rudatune.decision import printable


class Markup(str):
    """What `tag` returns, and the only thing that it does not escape."""


Content = str | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: str) -> Markup:
    """An attribute's trailing underscore is dropped, as in `class_`."""
    written = "".join(
        f' {key.rstrip("_")}="{_escaped(value)}"' for key, value in attributes.items() if value
    )
    return Markup(f"<{name}{written}>{_joined(content)}</{name}>")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escaped(content)
    return "".join(map(_joined, content))


def _escaped(text: str) -> str:
    return html.escape(printable(text))
