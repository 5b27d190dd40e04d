"""The rules of Penedo et al. 2024, "The FineWeb Datasets", section 3.6, and its pipeline's rule on line breaks."""

import numpy as np
import pyarrow.compute as pc
import regex
from pydantic import Field

from shardwright.core.records import arrays
from shardwright.steps.curation.rules.base import Amount, Measures, RuleSet, Share, Texts, ratio

_TERMINAL = regex.compile(r"\p{Sentence_Terminal}")


class FineWeb(RuleSet):
    min_punctuated_lines: Share = Field(
        default=0.12, description="The share of lines that must end as a sentence does."
    )
    max_short_lines: Share = Field(default=0.67, description="The share of lines that may be short.")
    short_line_length: int = Field(
        default=30, ge=0, strict=True, description="The most characters that a short line has."
    )
    max_repeated_line_chars: Share = Field(
        default=0.01, description="The share of characters that repeated lines may take."
    )
    max_line_breaks: Amount = Field(default=0.3, description="The most line breaks for each token.")

    def measure(self, texts: Texts) -> tuple[Texts, Measures]:
        return texts, self._measures(texts)

    def _measures(self, texts: Texts) -> Measures:
        lines, line_breaks = texts.lines, texts.count("\n")
        last = pc.utf8_slice_codeunits(lines.strings, -1).dictionary_encode()
        is_terminal = np.array([bool(_TERMINAL.match(each)) for each in last.dictionary.to_pylist()], np.bool_)
        yield "min_punctuated_lines", lines.share(is_terminal[arrays.to_numpy(last.indices)])
        yield "max_short_lines", lines.share(lines.lengths <= self.short_line_length)
        repeated = lines.total(lines.lengths * lines.repeats())
        yield "max_repeated_line_chars", ratio(repeated, texts.lengths - line_breaks)
        yield "max_line_breaks", ratio(line_breaks, np.diff(texts.tokens.edges))
