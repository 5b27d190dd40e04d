"""A tokenizer that is quick to prepare, travels to workers whole, and loads its engine there."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field

from shardwright.core import digests, gc_pause
from shardwright.core.errors import RecipeError, ShardwrightError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.manifest import TokenizerEntry
from shardwright.steps.tokenizing import definition
from shardwright.steps.tokenizing.batches import Unusable, as_utf8
from shardwright.steps.tokenizing.declared import Declared
from shardwright.steps.tokenizing.definition import Definition
from shardwright.steps.tokenizing.fast import FastEngine, passes_probe
from shardwright.steps.tokenizing.files import TokenizerFiles, parse_object, portable
from shardwright.steps.tokenizing.reference import ReferenceEngine, library_version
from shardwright.steps.tokenizing.runs import NO_MARKS, Marks, Runs
from shardwright.steps.tokenizing.shapes import Shape, shape_of


@frozen
class Tokenizer:
    """Equal tokenizers share their engines, so each process loads them once however often it unpickles."""

    name: str
    digest: str
    """Of the file's content, and of the tokens that other files add to it."""
    spells_controls: bool
    """Whether the name of a control token in a text gives that token, or stays text."""
    entry: TokenizerEntry = field(compare=False)
    controls: tuple[str, ...] = field(compare=False)
    control_names: Mapping[int, str] = field(compare=False, repr=False)
    """The same by their ids."""
    opening: tuple[int, ...] = field(compare=False)
    """The ids, such as BOS, that the file asks for at the start of a text. `encode` does not add them."""
    marks: Mapping[str, int] = field(compare=False)
    """The ids of the marks that `load` was asked for."""
    definition: Definition = field(compare=False, repr=False)
    shape: Shape | None = field(compare=False, repr=False)

    @classmethod
    @gc_pause.paused()
    def load(
        cls,
        files: TokenizerFiles,
        *,
        marks: Iterable[str] = (),
        spells_controls: bool = False,
        declared: Declared | None = None,
    ) -> "Tokenizer":
        content, what = files.main(), f"tokenizer {files.name!r}"
        file = parse_object(content, what)
        try:
            changed = declared.add_to(file) if declared else []
            ids = definition.model_ids(file)
            added = definition.number_added_tokens(file, ids)
            largest_id = max([*ids.values(), *added.values()])
            mark_ids = {mark: added.get(mark, ids.get(mark, -1)) for mark in marks}
            controls = tuple(each["content"] for each in file["added_tokens"] if definition.is_control(each))
            opening = tuple(definition.opening_ids(file.get("post_processor")))
            definition.drop_extras(file)
            if not spells_controls:
                definition.seal_control_tokens(file, ids)
            shape = shape_of(file)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RecipeError(f"{what} is not in the format of a tokenizer.json") from None
        for mark, number in mark_ids.items():
            if number < 0:
                advice = f": {suggest(mark, controls[:20])}" if controls else ""
                raise RecipeError(f"{what} has no token {mark!r}{advice}")
        if file.get("version") == "2.0" and library_version().startswith("0."):
            raise RecipeError(f"{what} was saved by tokenizers 1, and {library_version()} cannot read it")
        size = max((largest_id, *opening)) + 1
        return cls(
            name=files.name,
            digest=digests.of_json(digests.of_bytes(content), changed) if changed else digests.of_bytes(content),
            spells_controls=spells_controls,
            entry=TokenizerEntry(
                name=portable(files.name),
                sha256=digests.sha256([content]),
                vocab_size=size,
                revision=files.revision,
            ),
            controls=controls,
            control_names={added[name]: name for name in controls},
            opening=opening,
            marks=mark_ids,
            definition=Definition.of(file, size),
            shape=shape,
        )

    @property
    def largest_id(self) -> int:
        return self.entry.vocab_size - 1

    @property
    def environment(self) -> dict[str, str]:
        """Some stages, such as BERT's and `Digits`, follow the library's own tables of Unicode."""
        proven_alike = self.shape is not None and not self.shape.digits and not self.shape.nfc
        return {} if proven_alike else {"tokenizers": library_version()}

    def encode(self, texts: Iterable[str], marks: Marks = NO_MARKS) -> Runs:
        """Each text's ids, with nothing added but these marks."""
        return self.encode_utf8(as_utf8(texts), marks)

    def encode_utf8(self, texts: Sequence[bytes], marks: Marks = NO_MARKS) -> Runs:
        engine = _fast_engine(self) or _reference_engine(self)
        try:
            return engine.encode(texts, marks)
        except (ShardwrightError, MemoryError, OSError):
            raise
        except Exception as error:  # tokenizers 0.x raises nothing narrower
            raise Unusable(f"the tokenizer cannot encode it: {error}") from None

    def decode(self, ids: list[int]) -> str:
        return _reference_engine(self).decode(ids)


@functools.lru_cache(maxsize=4)
def _reference_engine(tokenizer: Tokenizer) -> ReferenceEngine:
    return ReferenceEngine(tokenizer.definition, tokenizer.name)


@functools.lru_cache(maxsize=4)
def _fast_engine(tokenizer: Tokenizer) -> FastEngine | None:
    # Whatever keeps gigatoken from loading, the reference either works or says what is wrong.
    with contextlib.suppress(ImportError, RuntimeError, ValueError):
        if tokenizer.shape and passes_probe(tokenizer.definition, tokenizer.shape):
            return FastEngine(tokenizer.definition, tokenizer.shape, lambda: _reference_engine(tokenizer))
    return None
