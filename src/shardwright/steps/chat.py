"""The `chat` step: a conversation becomes the tokens for fine-tuning, preference training or generation."""

import datetime
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue, model_validator

from shardwright.core import digests
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.options import Names, PathText
from shardwright.core.records import arrays
from shardwright.core.records.batch import Batch
from shardwright.core.storage import locate
from shardwright.steps.base import Operation
from shardwright.steps.tokenizing.batches import Unusable, with_columns
from shardwright.steps.tokenizing.conversations import layouts, rows, templates
from shardwright.steps.tokenizing.conversations.layouts import Record
from shardwright.steps.tokenizing.conversations.printing import any_of
from shardwright.steps.tokenizing.conversations.rendering import Renderer
from shardwright.steps.tokenizing.declared import declared_tokens, read_json
from shardwright.steps.tokenizing.files import TokenizerFiles, portable
from shardwright.steps.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.steps.tokenizing.runs import Runs
from shardwright.steps.tokenizing.tokenizer import Tokenizer


class Chat(TokenizingStep):
    """Render a conversation with a chat template, and label the tokens to train on."""

    name = "chat"

    tokenizer: PathText = Field(description=TOKENIZER)
    task: layouts.Task = Field(
        "supervised", description="What to write: ids with labels, a chosen and a rejected answer, or a prompt alone."
    )
    field: str = Field("messages", description="The field that holds the list of messages.")
    fields: dict[str, str | None] = Field(
        {}, description="Other names for the layouts' fields, or null for one not to read: {instruction: question}."
    )
    roles: dict[str, str] = Field({}, description="The roles that the data's own stand for: {bot: assistant}.")
    template: PathText | Literal[False] | None = Field(
        None, description="Jinja text, or its file, or false for plain text. Default: the tokenizer's own."
    )
    train_on: Literal["assistant", "last", "all"] = Field("assistant", description="Which turns get labels.")
    max_length: int | None = Field(None, gt=1, description="The most tokens in a row.")
    overlong: Literal["truncate", "drop", "fail"] = Field("truncate", description="For a row past `max_length`.")
    variables: dict[str, JsonValue] = Field({}, description="More variables for the template.")
    date: datetime.date | None = Field(None, description="What a template that reads the clock takes for today.")
    allowed_tokens: Names = Field((), description="Control tokens that a message may spell, such as <image>.")
    prefix: str = Field("", description="Text before the name of each field that the step writes.")
    keep: bool = Field(False, description="Keep the messages beside their ids.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        for name in self.fields:
            if name == "messages":
                raise ValueError("fields: the messages' field is named by `field`")
            if name not in layouts.FIELDS:
                raise ValueError(f"fields: no layout has {name!r}: {suggest(name, layouts.FIELDS)}")
        if self.task != "supervised" and self.train_on != "assistant":
            raise ValueError(f"`train_on` chooses labels, and task {self.task} writes none")
        if self.overlong != "truncate" and self.max_length is None:
            raise ValueError("`overlong` needs a `max_length`")
        return self

    def prepare(self, folder: str) -> Operation:
        files = TokenizerFiles(self.tokenizer, self.revision, folder)
        config = read_json(files, "tokenizer_config.json")
        tokenizer = Tokenizer.load(files, spells_controls=True, declared=declared_tokens(files, config))
        for name in self.allowed_tokens:
            if name not in tokenizer.controls:
                raise RecipeError(
                    f"allowed_tokens: {name!r} is not a control token: {suggest(name, tokenizer.controls)}"
                )
        sources, variables = self._templates(files, config, folder)
        renderers = {name: Renderer(source, variables, self.date) for name, source in sources.items()}
        for renderer in renderers.values():
            renderer.check()
        forbidden = any_of(set(tokenizer.controls) - set(self.allowed_tokens))
        maker = rows.RowMaker(tokenizer, renderers, variables.get("eos_token"), forbidden, self.train_on)
        names = self.fields | ({} if self.field == "messages" else {"messages": self.field})
        known = layouts.Layouts(self.task, names, self.roles, bool(sources))
        return Operation(
            apply=_Converter(self, known, maker),
            fingerprint=digests.of_json(tokenizer.digest, *sources.values(), variables),
            details={"tokenizer": tokenizer.digest, "template": digests.of_json(*sources.values(), variables)},
            environment=tokenizer.environment,
            replaces=None if self.keep else self.field,
            named_fields=list(filter(None, names.values())),
            alternative_fields=known.main_fields(),
            publishes_dropped=self.max_length is not None,
            drop_reason="longer than max_length",
            writes_labels=self.task == "supervised",
            largest_token=tokenizer.largest_id,
            tokenizer=tokenizer.entry,
            decode=tokenizer.decode,
        )

    def previous_fingerprint(self, folder: str) -> str | None:
        """The first release read neither declared tokens nor a `tool_use` template."""
        files = TokenizerFiles(self.tokenizer, self.revision, folder)
        sources, variables = self._templates(files, read_json(files, "tokenizer_config.json"), folder)
        return digests.of_json(digests.of_bytes(files.main()), sources.get("default"), variables)

    def describe(self) -> dict[str, Any]:
        file = self._template_file
        return super().describe() | ({"template": portable(file)} if file else {})

    @property
    def _template_file(self) -> str | None:
        return self.template if self.template and not re.search(r"\{[{%]", self.template) else None

    def _templates(
        self, files: TokenizerFiles, config: dict[str, Any], folder: str
    ) -> tuple[dict[str, str], dict[str, Any]]:
        """The templates by name, and their variables."""
        variables = templates.named_tokens(files, config) | self.variables
        if self.template is None:
            return templates.own_templates(files, config), variables
        if self._template_file is None:
            return {"default": self.template} if self.template else {}, variables
        file = locate(self._template_file, folder)
        if not file.is_file():
            raise RecipeError(f"template: this is not Jinja text, and there is no file {file}")
        if not (source := templates.as_template(file.read(), str(file))):
            raise RecipeError(f"template: {file} is empty")
        return {"default": source}, variables


class _Converted(NamedTuple):
    position: int
    row: rows.Row
    taken: list[str]
    """The fields that the row was made of."""


@frozen
class _Converter:
    options: Chat
    layouts: layouts.Layouts
    maker: rows.RowMaker

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            # Records of different layouts lose different fields.
            for taken, run in groupby(self._converted(batch), key=lambda each: each.taken):
                positions, made, _ = zip(*run, strict=True)
                own = batch if len(positions) == len(batch) else batch.take(positions)
                columns = {self.options.prefix + name: self._column(name, made) for name in made[0]}
                removed = [] if self.options.keep else taken
                self._warn_of_overwriting(own, list(columns))
                yield with_columns(own, columns, without=removed)

    def _converted(self, batch: Batch) -> Iterator[_Converted]:
        records = list(self.layouts.records(batch))
        drafts = list(map(self._draft, records))
        made = self.maker.rows([each for each in drafts if isinstance(each, rows.Draft)])
        for position, (record, draft) in enumerate(zip(records, drafts, strict=True)):
            row = next(made) if isinstance(draft, rows.Draft) else draft
            fitting = row if isinstance(row, Unusable) else self._within_length(row, batch, position)
            if isinstance(fitting, Unusable):
                batch.reject(position, str(fitting))
                continue
            for doubt in sorted(record.doubts):
                batch.warn(position, doubt)
            if fitting:
                yield _Converted(position, fitting, record.taken)

    def _draft(self, record: Record) -> rows.Draft | Unusable:
        """Errors wait for their turn, so that the first bad record is the one that a failed build names."""
        try:
            return self.maker.draft(self.options.task, self.layouts.read(record), record.doubts)
        except Unusable as error:
            return error
        except RecursionError:
            return Unusable("its values are nested too deeply")

    def _within_length(self, row: rows.Row, batch: Batch, position: int) -> rows.Row | Unusable | None:
        limit, overlong, length = self.options.max_length, self.options.overlong, rows.length_of(row)
        if limit is None or length <= limit:
            return row
        reason = f"it has {length:,} tokens, and `max_length` is {limit:,}"
        if overlong == "fail":
            return Unusable(reason)
        cut = rows.truncated(row, limit) if overlong == "truncate" else None
        if cut:
            batch.scope.count("rows truncated", 1)
            return cut
        if overlong == "truncate":
            reason += ", which would leave nothing of use"
        batch.scope.dropped(int(batch.origins.file[position]), int(batch.origins.row[position]), reason)
        return None

    def _column(self, name: str, made: tuple[rows.Row, ...]) -> pa.Array:
        dtype = np.int32 if name == arrays.LABELS else self.maker.tokenizer.definition.dtype
        return Runs.of([row[name] for row in made], dtype).column()

    def _warn_of_overwriting(self, batch: Batch, names: list[str]) -> None:
        for name in sorted(set(names).intersection(batch.field_names())):
            for position, value in enumerate(batch.column(name)):
                if value is not None:
                    batch.warn(position, f"its field {name!r} is overwritten: to keep both, give this step a `prefix`")
