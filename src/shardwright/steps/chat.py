"""The `chat` step: a conversation becomes `input_ids`, and `labels` for the turns to train on."""

import datetime
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import Field, JsonValue

from shardwright.core import digests
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.options import Names, PathText
from shardwright.core.records import arrays
from shardwright.core.records.batch import Batch
from shardwright.core.storage import locate
from shardwright.steps.base import Operation
from shardwright.steps.tokenizing import conversations, masks, templates
from shardwright.steps.tokenizing.batches import Unusable, converted, required, with_columns
from shardwright.steps.tokenizing.files import TokenizerFiles, portable
from shardwright.steps.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.steps.tokenizing.tokenizer import Tokenizer


class Chat(TokenizingStep):
    """Render a conversation with a chat template, and label the tokens to train on."""

    name = "chat"

    tokenizer: PathText = Field(description=TOKENIZER)
    field: str = Field("messages", description="The field that holds the list of messages.")
    template: PathText | None = Field(None, description="Jinja text, or its file. Default: the tokenizer's own.")
    train_on: Literal["assistant", "last", "all"] = Field("assistant", description="Which turns get labels.")
    variables: dict[str, JsonValue] = Field({}, description="More variables for the template.")
    date: datetime.date | None = Field(None, description="What a template that reads the clock takes for today.")
    allowed_tokens: Names = Field((), description="Control tokens that a message may spell, such as <image>.")
    keep: bool = Field(False, description="Keep the messages beside their ids.")

    def prepare(self, folder: str) -> Operation:
        files = TokenizerFiles(self.tokenizer, self.revision, folder)
        tokenizer = Tokenizer.load(files, spells_controls=True)
        for name in self.allowed_tokens:
            if name not in tokenizer.controls:
                raise RecipeError(f"allowed_tokens: {name!r} is no control token: {suggest(name, tokenizer.controls)}")
        config = templates.read_config(files)
        source = self._given_template(folder) or templates.own_template(files, config)
        variables = templates.named_tokens(config) | self.variables
        renderer = conversations.Renderer(source, variables, self.date, tokenizer.controls)
        renderer.check()
        forbidden = conversations.any_of([name for name in tokenizer.controls if name not in self.allowed_tokens])
        return Operation(
            apply=partial(converted, _Labeller(self, tokenizer, renderer, re.compile(forbidden))),
            fingerprint=digests.of_json(tokenizer.digest, source, variables),
            details={"tokenizer": tokenizer.digest, "template": digests.of_json(source, variables)},
            environment=tokenizer.environment,
            replaces=None if self.keep else self.field,
            largest_token=tokenizer.largest_id,
            decode=tokenizer.decode,
        )

    def describe(self) -> dict[str, Any]:
        file = self._template_file
        return super().describe() | ({"template": portable(file)} if file else {})

    @property
    def _template_file(self) -> str | None:
        return None if re.search(r"\{[{%]", self.template or "") else self.template

    def _given_template(self, folder: str) -> str | None:
        if self._template_file is None:
            return self.template
        file = locate(self._template_file, folder)
        if not file.is_file():
            raise RecipeError(f"template: this is not Jinja text, and there is no file {file}")
        if not (source := templates.as_template(file.read(), str(file))):
            raise RecipeError(f"template: {file} is empty")
        return source


@dataclass(frozen=True)
class _Labeller:
    options: Chat
    tokenizer: Tokenizer
    renderer: conversations.Renderer
    forbidden: re.Pattern[str]

    def __call__(self, batch: Batch) -> Batch:
        field = self.options.field
        chats = [
            conversations.messages_of(turns) for turns in required(batch, field, list | tuple, "a list of messages")
        ]
        tools = [conversations.tools_of(given) for given in batch.column("tools")]
        for text in conversations.texts_in([chats, tools]):
            if spelled := self.forbidden.search(text):
                raise Unusable(
                    f"a message spells the control token {spelled[0]}, with which it could forge a turn; "
                    "if that is meant, list it in `allowed_tokens`"
                )
        ids, labels = zip(*map(self._label, chats, tools), strict=True)
        columns = {
            arrays.TOKENS: self.tokenizer.column(ids),
            "labels": arrays.list_array(arrays.from_numpy(np.concatenate(labels)), list(map(len, labels))),
        }
        return with_columns(batch, columns, without=[] if self.options.keep else [field])

    def _label(self, messages: list[conversations.Message], tools: Any) -> tuple[Any, Any]:
        ids, labels = masks.labelled(self.tokenizer, *self.renderer.render(messages, tools, self.options.train_on))
        if (labels == masks.IGNORED).all():
            raise Unusable("the chat template gives no token to train on")
        return ids, labels
