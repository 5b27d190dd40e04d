"""The `tokenize` step: a field of text becomes `input_ids`."""

from functools import partial

from pydantic import Field

from shardwright.core.options import PathText
from shardwright.core.records.arrays import TOKENS
from shardwright.core.records.batch import Batch
from shardwright.steps.base import Operation
from shardwright.steps.tokenizing.batches import converted, required, with_columns
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.steps.tokenizing.runs import Marks
from shardwright.steps.tokenizing.tokenizer import Tokenizer


class Tokenize(TokenizingStep):
    """Replace a field of text with its token ids. Text that spells a control token stays text."""

    name = "tokenize"

    tokenizer: PathText = Field(description=TOKENIZER)
    field: str = Field("text", description="The field that holds the text.")
    bos: str | None = Field(None, description="A token to put before each text, such as <|endoftext|>.")
    eos: str | None = Field(None, description="A token to put after each text.")
    keep: bool = Field(False, description="Keep the text beside its ids.")

    def prepare(self, folder: str) -> Operation:
        files = TokenizerFiles(self.tokenizer, self.revision, folder)
        tokenizer = Tokenizer.load(files, marks=[mark for mark in (self.bos, self.eos) if mark is not None])
        return Operation(
            apply=partial(converted, partial(self._convert, tokenizer)),
            fingerprint=tokenizer.digest,
            details={"tokenizer": tokenizer.digest},
            environment=tokenizer.environment,
            shareable=True,
            replaces=None if self.keep else self.field,
            largest_token=tokenizer.largest_id,
            tokenizer=tokenizer.entry,
            decode=tokenizer.decode,
        )

    def _convert(self, tokenizer: Tokenizer, batch: Batch) -> Batch:
        marks = Marks(*(() if mark is None else (tokenizer.marks[mark],) for mark in (self.bos, self.eos)))
        column = tokenizer.encode(required(batch, self.field, str, "text"), marks).column()
        return with_columns(batch, {TOKENS: column}, without=[] if self.keep else [self.field])
