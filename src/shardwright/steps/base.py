"""The contract of a step: options that are checked once, and an operation that workers run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import Field

from shardwright.core.frozen import frozen
from shardwright.core.manifest import TokenizerEntry
from shardwright.core.options import Options
from shardwright.core.records.batch import Batch

Summary = TypeVar("Summary")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A step that is ready to run. It is pickled once for each worker, and may be run twice."""

    apply: Callable[[Iterator[Batch]], Iterable[Batch]]
    """Gets the batches of one part of one file, none of them empty, and yields the results in order."""

    fingerprint: str = ""
    """A digest of all but the options that decides the results: code, files, a tokenizer.

    It is the same in any folder and on any machine, because mode `append` stores it.
    """

    environment: Mapping[str, str] = field(default_factory=dict)
    """What else should invalidate the cache, such as the versions of libraries that the code imports."""

    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the libraries whose rules or models it applies. They count as `environment`, and mode `append` also stores
    them, to warn of a change. In `fingerprint`, an upgrade would end a dataset's appends."""

    warnings: Sequence[str] = ()
    """What every build should say of the step's options or files."""

    details: Mapping[str, str] = field(default_factory=dict)
    """The digests that `fingerprint` is made of, by name, so that a build can say which has changed."""

    watch_imports: bool = False
    """It runs the user's code, so the modules that it imports while it runs count too."""

    label: str | None = None
    """The step's name, unless the recipe gives one. Default: its kind."""

    one_to_one: bool = False
    """Each record gives one, whatever batch it is in."""

    batch_size: int | None = None
    """How many records it takes at once, if results depend on that. Data in memory is divided to fit."""

    shareable: bool = False
    """`apply` keeps nothing from one batch, or `batch_size` records, to the next. Several workers may share a part."""

    rejoin: Callable[[Iterator[Batch]], Iterable[Batch]] | None = None
    """Lets them share one batch too. From the results of its stretches, it gives those that the whole would have."""

    spans_files: bool = False
    """`apply` may get several small files at once, to fill batches of `batch_size`."""

    filters: bool = False
    """Of each batch, or each `batch_size` records, it yields one batch of those that stay, unchanged."""

    renumbers: bool = False
    """Its results get their ids and rows from their batch, not from their records."""

    reports_progress: bool = False
    """It calls `Scope.advance`, and the build's progress follows that instead of the reading."""

    publishes_dropped: bool = False
    """The records that the build's steps name with `Scope.dropped` are published, in `dropped.jsonl`."""

    drop_reason: str | None = None
    """Why it leaves out the records for which it gives no reason through `Scope.dropped_all`."""

    named_fields: Sequence[str] = ()
    """Fields that its options name, and that a record may lack. If all records do, the build warns."""

    alternative_fields: Sequence[str] = ()
    """Fields of which a record needs only one. The build does not warn that such records have nothing in common."""

    uses_seed: bool = False
    reads_whole_file: bool = False
    """A record's result depends on the other records of its file."""

    replaces: str | None = None
    """A field that the step removes, which `dedup` and splits may still name."""

    largest_token: int | None = None
    """The largest id that the step can put in `input_ids`."""

    tokenizer: TokenizerEntry | None = None
    """The tokenizer that makes `input_ids`, for the manifest."""

    decode: Callable[[list[int]], str] | None = None
    """Turns `input_ids` back into text, for previews."""

    writes_labels: bool = False
    """Its `labels` say which tokens to train on, so a build warns if the format leaves them out."""


@frozen(eq=False)
class PoolByParts(Generic[Summary, T]):
    """A `digest` for `Scope.pool` that takes a file part by part, so that workers can share the reading."""

    summarize: Callable[[Iterable[Batch], bool], Summary]
    """Gets one part's batches, and whether its result is for all the workers, and so worth more work."""
    join: Callable[[Iterable[Summary]], T]

    def __call__(self, batches: Iterable[Batch]) -> T:
        """For a scope that does not know the file's parts."""
        return self.join([self.summarize(batches, False)])


@dataclass(frozen=True, kw_only=True)
class PoolingOperation(Operation):
    """For built-in steps only: `shardwright.plugins` does not offer it."""

    own_pool: PoolByParts[Any, Any]
    """What it gives `Scope.pool` with a record's own file, if it `reads_whole_file`."""


class Step(Options, ABC):
    """A step's fields are its options in the recipe."""

    name: ClassVar[str]
    """Its kind."""

    # None of these changes a result, so `describe` leaves them out.
    given_name: str | None = Field(
        None, alias="name", min_length=1, exclude=True, description="What counts, plans and messages call this step."
    )
    checkpoint: bool | None = Field(
        None, exclude=True, description="Whether to keep this step's results. Default: if they are slow to make."
    )
    gpus: float = Field(
        0, ge=0, le=1024, exclude=True, description="GPUs for each worker of this step. A fraction shares one."
    )

    @abstractmethod
    def prepare(self, folder: str) -> Operation:
        """Check all that can be checked before work starts. Relative paths resolve against `folder`."""

    def describe(self) -> dict[str, Any]:
        """The options as JSON for the manifest and the cache's keys, with no absolute path or address."""
        return self.model_dump(mode="json", exclude_defaults=True, by_alias=True)

    def previous_fingerprint(self, folder: str) -> str | None:
        """The fingerprint that an earlier release gave the same step, if it differs. Mode `append` accepts both."""
        return None
