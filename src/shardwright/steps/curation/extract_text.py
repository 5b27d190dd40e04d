"""`extract_text`: the text of a page of HTML, by Resiliparse or trafilatura."""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardwright.core.errors import version_of
from shardwright.core.records import arrays, nesting
from shardwright.core.records.batch import Batch
from shardwright.steps.base import Operation
from shardwright.steps.curation.dropping import PASSED, DroppingStep, Verdicts, with_field

MAX_DEPTH = 256
"""Resiliparse's time grows with the square of a page's depth, and trafilatura's parser gives up past this one."""

_TOO_DEEP = " > ".join("*" * (MAX_DEPTH + 1))
_REASONS = ("no text", "nested too deeply")
_LIBRARIES = {"resiliparse": ("resiliparse",), "trafilatura": ("resiliparse", "trafilatura", "lxml")}


class ExtractText(DroppingStep):
    """Replace a page's HTML with its text, and drop the pages that have none."""

    name = "extract_text"

    field: str = Field("html", min_length=1, description="The field that holds the HTML.")
    into: str = Field("text", min_length=1, description="The top-level field that gets the text.")
    keep: bool = Field(False, description="Keep the HTML beside its text.")
    extractor: Literal["resiliparse", "trafilatura"] = Field(
        "resiliparse", description="The library. FineWeb used trafilatura, which is slower."
    )
    main_content: bool = Field(True, description="Leave out menus, footers and the like.")

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        if self.mark == self.into or (self.keep and self.field == self.into):
            raise ValueError(f"the text and {'the HTML' if self.keep else '`mark`'} cannot both be in {self.into!r}")
        if self.extractor == "trafilatura" and not self.main_content:
            raise ValueError("trafilatura finds only the main content: for all the text, use resiliparse")
        return self

    def prepare(self, folder: str) -> Operation:
        versions = {
            name: version_of(name, "the step `extract_text`", "shardwright[crawl]")
            for name in _LIBRARIES[self.extractor]
        }
        return Operation(apply=self._extract, shareable=True, versions=versions)

    def _extract(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch, pages in self.texts(batches):
            found = [self._text_of(page.as_py()) for page in pages]
            failed = np.array([1 if text is None else PASSED if text.strip() else 0 for text in found])
            texts = arrays.from_texts(text or "" for text in found)
            batch = with_field(batch if self.keep else _without(batch, self.field), self.into, texts)
            yield from self.settled(batch, Verdicts(_REASONS, failed))

    def _text_of(self, html: str) -> str | None:
        """None for a page that is nested too deeply. A time limit would make the result depend on the machine."""
        from resiliparse.extract.html2text import extract_plain_text
        from resiliparse.parse.html import HTMLTree

        tree = HTMLTree.parse(html)
        if tree.document is None or tree.document.query_selector(_TOO_DEEP) is not None:
            return None
        if self.extractor == "resiliparse":
            return extract_plain_text(tree, main_content=self.main_content, alt_texts=False)
        from trafilatura import extract

        # `deduplicate` remembers earlier pages, so a text would depend on its worker.
        return extract(html, favor_precision=True, include_comments=False, deduplicate=False) or ""


def _without(batch: Batch, field: str) -> Batch:
    data: pa.Table = nesting.lifted(batch.data, [field])
    if isinstance(data, list):
        return batch.with_data([{name: value for name, value in each.items() if name != field} for each in data])
    return batch.with_data(data.drop_columns([field]))
