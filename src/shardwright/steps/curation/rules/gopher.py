"""The quality rules of Rae et al. 2021, "Scaling Language Models", appendix A.1.1."""

from itertools import compress

import numpy as np
import pyarrow.compute as pc
from pydantic import Field

from shardwright.core.options import Names
from shardwright.core.progress import listed
from shardwright.core.records import arrays
from shardwright.steps.curation.rules.base import Amount, Count, Measures, RuleSet, Share, Texts, matches, ratio


class Gopher(RuleSet):
    min_words: Count = Field(default=50, description="The fewest words.")
    max_words: Count = Field(default=100_000, description="The most words.")
    min_word_length: Amount = Field(default=3, description="The lowest mean length of a word, in characters.")
    max_word_length: Amount = Field(default=10, description="The highest mean length of a word.")
    max_hashes: Amount = Field(default=0.1, description="The most # for each token.")
    max_ellipses: Amount = Field(default=0.1, description="The most ... and … for each token.")
    max_bullet_lines: Share = Field(default=0.9, description="The share of lines that may start with a bullet.")
    max_ellipsis_lines: Share = Field(default=0.3, description="The share of lines that may end in an ellipsis.")
    min_alphabetic: Share = Field(default=0.8, description="The share of tokens that must hold a letter.")
    min_stop_words: Count = Field(default=2, description="How many different `stop_words` must occur.")
    stop_words: Names = Field(
        default=("the", "be", "to", "of", "and", "that", "have", "with"), description="Common words. Case counts."
    )

    def warnings(self) -> list[str]:
        if not (self.min_stop_words and self.stop_words and "stop_words" in self.model_fields_set):
            return []
        words = Texts(arrays.from_bytes([word.encode() for word in self.stop_words], text=True))
        unmatched = list(compress(self.stop_words, np.diff(words.tokens.edges) != 1))
        cause = "each must be one word, and every Chinese or Japanese character counts as a word"
        return [f"no text can have the `stop_words` {listed(unmatched)}: {cause}"] if unmatched else []

    def measure(self, texts: Texts) -> tuple[Texts, Measures]:
        return texts, self._measures(texts)

    def _measures(self, texts: Texts) -> Measures:
        tokens, lines = texts.tokens, texts.lines
        count, words = np.diff(tokens.edges), tokens.total(tokens.is_word)
        yield "min_words", words
        yield "max_words", words
        mean_length = ratio(tokens.total(np.diff(tokens.offsets) * tokens.is_word), words)
        yield "min_word_length", mean_length
        yield "max_word_length", mean_length
        yield "max_hashes", ratio(texts.count("#"), count)
        yield "max_ellipses", ratio(texts.count("...") + texts.count("…"), count)
        yield "max_bullet_lines", lines.share(matches(pc.utf8_ltrim_whitespace(lines.strings), "^[-•‣⁃◦▪●]"))
        ends = [arrays.to_numpy(pc.ends_with(lines.strings, ellipsis)) for ellipsis in ("...", "…")]
        yield "max_ellipsis_lines", lines.share(np.logical_or(*ends))
        yield "min_alphabetic", ratio(tokens.total(tokens.has_letter), count)
        yield "min_stop_words", tokens.distinct_among(self.stop_words)
