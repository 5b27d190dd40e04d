"""The options that every step with a tokenizer has."""

from typing import Any, ClassVar

from pydantic import Field

from shardwright.steps.base import Step
from shardwright.steps.tokenizing.files import portable

TOKENIZER = "A model on the Hugging Face Hub, a tokenizer.json, or a folder that holds one."


class TokenizingStep(Step):
    paths: ClassVar[tuple[str, ...]] = ("tokenizer",)
    """The options that may name a file."""

    revision: str | None = Field(
        None, description="The Hub model's branch, tag or commit. A cached commit needs no network."
    )

    def describe(self) -> dict[str, Any]:
        options = super().describe()
        return options | {name: portable(options[name]) for name in self.paths if name in options}
