"""The reference engine: Hugging Face's tokenizers, of the 1.0 line or the 0.x line."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.core.errors import RecipeError
from shardwright.steps.tokenizing.definition import Definition
from shardwright.steps.tokenizing.runs import NO_MARKS, Marks, Runs, Tokens


def library_version() -> str:
    import tokenizers

    return tokenizers.__version__


class ReferenceEngine:
    def __init__(self, definition: Definition, name: str) -> None:
        import tokenizers

        self._seal, self._dtype = definition.seal, definition.dtype
        self._compiled = hasattr(tokenizers, "CompiledTokenizer")
        # The workers are the parallelism; a pool of threads in each would only contend.
        if self._compiled:
            tokenizers.set_max_threads(1)
        else:
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            loaded = tokenizers.Tokenizer.from_str(definition.to_json().decode())
            self._tokenizer: Any = loaded.compile() if self._compiled else loaded
        except MemoryError:
            raise
        except Exception as error:  # 0.x raises nothing narrower
            raise RecipeError(f"tokenizers {library_version()} cannot load {name!r}: {error}") from None

    def encode(self, texts: Sequence[bytes], marks: Marks = NO_MARKS) -> Runs:
        before, after = (np.array(each, self._dtype) for each in marks)
        found = self._each(list(map(bytes.decode, texts)))
        runs = Runs.of([run for ids in found for run in (before, ids, after)], self._dtype)
        return runs.merged(np.full(len(texts), 3))

    def _each(self, texts: Sequence[str]) -> list[Tokens]:
        if self._compiled:
            return [np.from_dlpack(each.ids_dlpack) for each in self._tokenizer.encode_batch(texts)]
        # One at a time, because an encoding of this line takes some hundred bytes for each token.
        encode = self._tokenizer.encode_batch_fast
        return [np.array(encode([text])[0].ids, np.uint32) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False).replace(self._seal, "")
