"""The rules of Raffel et al. 2020, "Exploring the Limits of Transfer Learning", section 2.2, without the bad words."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
from pydantic import Field

from shardwright.core.records import arrays
from shardwright.core.records.offsets import offsets_of
from shardwright.steps.curation.rules.base import Count, Fragments, Measures, RuleSet, Texts, lengths, matches
from shardwright.steps.curation.texts import joined_lines

_CITATION = r"\[(\d*|edit|citation needed)\]"
_POLICY = "(?i)terms of use|(privacy|cookie) policy|(uses?|use of) cookies"
_SENTENCE_BREAK = r"""[.!?]["'”’)\]]*[\s\p{Z}]"""


class C4(RuleSet):
    citations: bool = Field(default=True, description="Remove marks such as [1], [edit] and [citation needed].")
    terminal_punctuation: bool = Field(
        default=True, description="Remove lines that end in none of . ! ? \" ', or in three dots."
    )
    min_line_words: Count = Field(default=3, description="Remove lines with fewer words between spaces.")
    max_word_length: Count = Field(default=1000, description="Remove lines that have a longer word.")
    javascript: bool = Field(default=True, description="Remove lines that mention JavaScript.")
    policy: bool = Field(default=True, description="Remove lines about terms of use, privacy policies and cookies.")
    lorem_ipsum: bool = Field(default=True, description="Drop a text if a line that stays says lorem ipsum.")
    curly_bracket: bool = Field(default=True, description="Drop a text if a line that stays has a {.")
    min_sentences: Count = Field(default=5, description="The fewest sentences that must stay.")

    def measure(self, texts: Texts) -> tuple[Texts, Measures]:
        lines = self._staying(texts.lines)
        breaks = arrays.to_numpy(pc.count_substring_regex(lines.strings, _SENTENCE_BREAK))
        measures = {
            "lorem_ipsum": lines.total(matches(lines.strings, "(?i)lorem ipsum")),
            "curly_bracket": lines.total(matches(lines.strings, r"\{")),
            "min_sentences": lines.total(breaks + 1),
        }
        return Texts(joined_lines(lines.strings, lines.total())), iter(measures.items())

    def _staying(self, lines: Fragments) -> Fragments:
        strings = pc.replace_substring_regex(lines.strings, _CITATION, "") if self.citations else lines.strings
        lines = replace(lines, strings=pc.utf8_trim_whitespace(strings))
        lines = lines.where(lines.lengths > 0)
        if self.terminal_punctuation:
            trails_off = arrays.to_numpy(pc.ends_with(lines.strings, "..."))
            lines = lines.where(matches(lines.strings, "[.!?\"']$") & ~trails_off)
        words, counts = arrays.list_parts(pc.utf8_split_whitespace(lines.strings))
        longest = np.maximum.reduceat(lengths(words), offsets_of(counts)[:-1])
        removed = self.breaks("min_line_words", counts) | self.breaks("max_word_length", longest)
        removed |= self.breaks("javascript", matches(lines.strings, "(?i)javascript"))
        removed |= self.breaks("policy", matches(lines.strings, _POLICY))
        return lines.where(~removed)
