"""Words and tables on the page. Streamlit reads most strings as Markdown, so users' text passes through here."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from moesim.base.errors import InputError
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.uploads import without_server_paths
from moesim.dashboard.wording import in_page_words

MAX_MESSAGE_CHARACTERS = 1500
_WORD_JOINER = "\u2060"


def plain(text: str) -> str:
    """Markdown that shows as `text`. Links and emoji are found after unescaping, so an invisible mark breaks them."""
    text = re.sub(
        r"(:(?=\S)|@|(?i:www)(?=\.))", rf"\1{_WORD_JOINER}", without_server_paths(text)[:MAX_MESSAGE_CHARACTERS]
    )
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))


def message(text: str) -> str:
    """As `plain`, for the library's own words: with the page's remedies, and with `names` as code."""
    text = " ".join(in_page_words(without_server_paths(text)[:MAX_MESSAGE_CHARACTERS]).split())
    pieces = re.split(r"( ?(?<!`)`[\w .=,+-]+`(?!`) ?)", text)
    return "".join(piece if at % 2 else plain(piece) for at, piece in enumerate(pieces))


def sentence(text: str) -> str:
    """A message that begins with a word, and not with a field's or a file's name, gets a capital."""
    return message(text[:1].upper() + text[1:] if re.match(r"(the|there|this|a|no|stopped|upload) ", text) else text)


def heading(title: str, about: str | None = None) -> None:
    st.markdown(f"##### {title}", help=about, anchors=False)


def headline(label: str, value: str, note: str, about: str) -> None:
    st.metric(label, value, help=about, border=True, delta_description=note)


def bullets(lines: Iterable[str]) -> None:
    if text := "\n".join(f"- {message(line)}" for line in lines):
        st.markdown(text)


def caveats(lines: Iterable[str]) -> None:
    """Under the figures that they qualify."""
    for line in lines:
        st.caption(f":orange[:material/warning:] {message(line)}")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1, bold: Sequence[str] = ()) -> None:
    """The first `left` columns hold text, and the rest figures. `bold` names rows by their first cell."""

    def line(cells: Sequence[object], tag: str) -> str:
        texts = (escape(without_server_paths(str(cell))) for cell in cells)
        inside = "".join(f"<{tag}{' class=words' * (at < left)}>{text}</{tag}>" for at, text in enumerate(texts))
        return f"<tr{' class=bold' * (cells[0] in bold)}>{inside}</tr>"

    st.html(f"<div class=figures><table>{line(headers, 'th')}{''.join(line(row, 'td') for row in rows)}</table></div>")


def chart(figure: go.Figure, key: str, on_click: Callable[[Any], None] | None = None) -> None:
    """`on_click` gets the custom data of the point."""
    drawn = st.session_state.get(key)

    def selected() -> None:
        if on_click and st.session_state[key] != drawn:  # Streamlit also calls it for a chart that has just left
            for point in st.session_state[key].selection.points:
                if "customdata" in point:
                    on_click(point["customdata"])

    tools = {"displaylogo": False, "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]]}
    st.plotly_chart(
        figure, key=key, config=tools, on_select=selected if on_click else "ignore", selection_mode="points"
    )


def messages(visit: AnyEditor, *controls: str) -> None:
    """What there is to say beside these controls."""
    for said in (visit.message, visit.error):
        if said and said.control in controls:
            (st.error if said.is_error else st.info)(sentence(said.text))


@contextmanager
def errors_shown() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        st.error(sentence(str(error)))
