"""`language`: keep the texts in some languages, as CLD2 detects them."""

from importlib.metadata import version
from types import ModuleType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator, model_validator

from shardwright.core.errors import RecipeError, require, suggest
from shardwright.core.options import Names
from shardwright.core.records import arrays
from shardwright.steps.base import Operation
from shardwright.steps.curation.dropping import PASSED, DroppingStep, Verdicts

UNKNOWN = "und"
# CLD2 has withdrawn codes for Hebrew and Javanese, and `xx` for a script in which it knows no language.
_STANDARD_CODES = {"iw": "he", "jw": "jv", "un": UNKNOWN, "xx": UNKNOWN}
_NONCHARACTERS = "".join(rf"\x{{{plane:X}FFFE}}\x{{{plane:X}FFFF}}" for plane in range(17))
_REFUSED = rf"[\x00-\x08\x0B\x0E-\x1F\x7F-\x9F\x{{FDD0}}-\x{{FDEF}}{_NONCHARACTERS}]"
"""CLD2 raises an error for a text that has one of these."""


class Language(DroppingStep):
    """Keep the texts in some languages. The verdict is the language's code, or `und` if there is no telling."""

    name = "language"

    keep: Names | None = Field(None, min_length=1, description="The languages to keep, as codes such as en and zh.")
    min_share: float = Field(0.5, ge=0, le=1, description="A text with less of it in its main language counts as und.")

    @field_validator("keep", mode="before")
    @classmethod
    def _norwegian(cls, keep: Any) -> Any:
        if keep is False or (isinstance(keep, list | tuple) and any(each is False for each in keep)):
            raise ValueError('YAML reads no as false: for Norwegian, write "no" in quotes')
        return keep

    @model_validator(mode="after")
    def _has_a_purpose(self) -> Self:
        if self.keep is None and self.mark is None:
            raise ValueError("give `keep`, such as [en], or `mark`, a field for each record's language")
        return self

    def prepare(self, folder: str) -> Operation:
        cld2 = _cld2()
        codes = {name.lower(): _standard(code) for name, code in cld2.LANGUAGES if name in cld2.DETECTED_LANGUAGES}
        for code in self.keep or ():
            if code not in codes.values():
                known = codes.get(code.lower())
                advice = f"write {known!r}" if known else suggest(code.lower(), sorted(set(codes.values())))
                raise RecipeError(f"language: keep: no language has the code {code!r}: {advice}")
        model = f"CLD2 {cld2.VERSION}"
        return self.operation(
            self._judge, fingerprint=model, details={"model": model}, versions={"pycld2": version("pycld2")}
        )

    def _judge(self, texts: pa.Array) -> Verdicts:
        detect, found = _cld2().detect, []
        for text in pc.replace_substring_regex(texts, _REFUSED, " ").to_pylist():
            _, code, percent, _ = detect(text, isPlainText=True)[2][0]
            found.append(_standard(code) if percent / 100 >= self.min_share else UNKNOWN)
        codes, places = np.unique(found, return_inverse=True)
        is_kept = np.isin(codes, self.keep or codes)
        marks = arrays.from_texts(found)
        return Verdicts(codes.tolist(), np.where(is_kept[places], PASSED, places), marks=marks)


def _cld2() -> ModuleType:
    return require("pycld2", "the step `language`", "shardwright[language]")


def _standard(code: str) -> str:
    language = code.partition("-")[0]
    return _STANDARD_CODES.get(language, language)
