"""What says where raw data is and how to read it."""

import os
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from shardwright.core.options import Names, Options
from shardwright.core.progress import listed
from shardwright.sources.base import Attachments


class ReadOptions(Options):
    """Keys beyond these are the options of the format."""

    model_config = ConfigDict(extra="allow")

    path: Any = Field(description="A file, folder, glob or URL; in Python also the data itself.")
    format: str | None = Field(None, description="Default: by each file's suffix, or the folder's index.")
    fields: Names | None = Field(None, description="The only fields to read.")
    types: dict[str, Any] | None = Field(None, alias="schema", description="Types for fields, by name.")
    split: str | None = Field(None, description="Which split of a dataset to read.")
    attach: Attachments | None = Field(None, description="Fields to fill with the bytes of files.")
    hive_partitioning: bool | None = Field(
        None, description="Whether a folder such as `lang=en` gives its records a field. Default: no, with a warning."
    )

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, cls):
            return given
        given = given if isinstance(given, dict) and not is_dataset_dict(given) else {"path": given}
        if isinstance(given.get("path"), os.PathLike):
            return given | {"path": os.fspath(given["path"])}
        if given.get("path") is None:
            keys = listed([repr(key) for key in given if key != "path"])
            raise ValueError(
                f"an input needs a `path`, and this has only {keys}" if keys else "an input needs a `path`"
            )
        return given

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.path, str)

    @property
    def format_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def shared_options(self) -> dict[str, Any]:
        """Those that every source takes."""
        return {
            "fields": self.fields,
            "schema": self.types,
            "attach": self.attach,
            "hive_partitioning": self.hive_partitioning,
        }


def is_dataset_dict(given: Any) -> bool:
    return type(given).__name__ == "DatasetDict"
