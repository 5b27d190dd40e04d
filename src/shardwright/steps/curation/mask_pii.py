"""`mask_pii`: replace e-mail addresses and public IP addresses."""

import ipaddress
import platform
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
import regex
from pydantic import Field, model_validator

from shardwright.core.records import arrays
from shardwright.core.records.batch import Batch
from shardwright.steps.base import Operation
from shardwright.steps.curation.texts import TextStep, joined_lines

_HINT = r"[^\s]@[^\s]+\.|\d\.\d+\.\d+\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]]*:"
"""Every address holds this. Arrow finds the few lines that do, and only those are searched in Python."""

# Only letters that have case, so that an address in Chinese or Thai text does not take its neighbours with it.
_LETTER = r"\p{Lu}\p{Ll}\p{Inherited}"
_LOCAL = rf"[{_LETTER}0-9_%+\-]"
_IPV4 = r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
# An address starts nowhere inside a run that an earlier try has read, so the search takes linear time.
# The end of the last address, `\G`, is the exception: in `a@b.org%2Cc@d.org`, one follows it at once.
_ADDRESS = regex.compile(
    rf"(?P<email>(?:(?<!{_LOCAL}[.']?)|(?<=\G[.']?)){_LOCAL}++(?:[.']{_LOCAL}++)*+"
    rf"@(?:[{_LETTER}0-9\-]++\.)+(?:xn--[a-z0-9]+|[{_LETTER}]{{2,}}))"
    rf"|(?<![{_LETTER}0-9]|[0-9]\.)"
    rf"(?:{_IPV4}|[23][0-9A-Fa-f]{{3}}(?::[0-9A-Fa-f]{{0,4}}){{1,6}}:(?:{_IPV4}|[0-9A-Fa-f]{{1,4}}|(?<=::)))"
    rf"(?![{_LETTER}0-9]|\.[0-9])"
)


class MaskPii(TextStep):
    """Replace e-mail addresses and public IP addresses. It finds no other personal data."""

    name = "mask_pii"

    email: str | None = Field("email@example.com", description="What replaces an e-mail address. null leaves them.")
    ip: str | None = Field("192.0.2.1", description="What replaces a public IPv4 or IPv6 address. null leaves them.")

    @model_validator(mode="after")
    def _has_a_purpose(self) -> Self:
        if self.email is None and self.ip is None:
            raise ValueError("with both `email` and `ip` null, there is nothing to mask")
        return self

    def prepare(self, folder: str) -> Operation:
        # Python's own list says which addresses are public.
        versions = {"regex": version("regex"), "ipaddress": platform.python_version()}
        return Operation(apply=self._apply, one_to_one=True, shareable=True, versions=versions)

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch, texts in self.texts(batches):
            figures = Counter[str]()
            lines, counts = arrays.list_parts(pc.split_pattern(texts, "\n"))
            hinted = pc.match_substring_regex(lines, _HINT)
            mask = partial(_ADDRESS.sub, partial(self._replacement, figures))
            masked = arrays.from_texts(map(mask, lines.filter(hinted).to_pylist()))
            for label, amount in figures.items():
                batch.scope.count(label, amount)
            lines = pc.replace_with_mask(lines, hinted, masked.cast(pa.large_string()))
            yield self.with_texts(batch, joined_lines(lines, counts))

    def _replacement(self, figures: Counter[str], found: regex.Match[str]) -> str:
        if found["email"]:
            label, replacement = "e-mail addresses", self.email
        else:
            label, replacement = "IP addresses", self.ip if _is_public(found[0]) else None
        if replacement is None:
            return found[0]
        figures[label] += 1
        return replacement


def _is_public(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).is_global
    except ValueError:
        return False
