"""One chat template with its variables, and the made-up messages with which its ways are found out."""

import datetime
from collections.abc import Mapping
from typing import Any

from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations import templates
from shardwright.steps.tokenizing.conversations.messages import Message
from shardwright.steps.tokenizing.definition import SEAL

STAND_IN = f"x{SEAL}x"
"""Text that no record holds, and that no escaping changes."""

GREETING: Message = {"role": "user", "content": "Hello"}
OPENINGS = ([GREETING], [{"role": "system", "content": "Hello"}, GREETING])
"""Ways to start a conversation. Some templates refuse a system message, and some need one."""


@frozen
class Renderer:
    source: str
    variables: Mapping[str, Any]
    date: datetime.date | None

    def check(self) -> None:
        """Raise what would go wrong with any conversation."""
        templates.compiled(self.source, self.date)
        if "eos_token" in self.source and "eos_token" not in self.variables:
            raise RecipeError(
                "the chat template uses eos_token, which the tokenizer's files do not name: give it in `variables`"
            )
        try:
            self.marked([GREETING, {"role": "assistant", "content": "Hello"}])
        except Unusable as error:  # a template may well refuse this conversation, and take the real ones
            if "'strftime_now' is undefined" in str(error):
                raise RecipeError("the chat template prints today's date: fix one with `date: 2025-01-31`") from None

    def marked(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        """The text, with `templates.MARK` around what `{% generation %}` blocks wrote."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
        template = templates.compiled(self.source, self.date)
        try:
            return template.render({"documents": None, **self.variables, **given})
        except MemoryError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            raise Unusable(f"the chat template failed: {error}") from None

    def text(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        return self.marked(messages, tools, prompting).replace(templates.MARK, "")
