"""Few-shot prompts as text and as tokens, fitted to a length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from shardwright.tokenizing.batches import Unusable
from shardwright.tokenizing.reference import Tokens
from shardwright.tokenizing.tasks import Question, Task
from shardwright.tokenizing.tokenizer import Tokenizer


@dataclass(slots=True)
class Prompt:
    question: Question
    shots: list[str]
    preamble: str = ""
    asked: Sequence[str] = ()
    """The question as it follows the preamble, once for each of its contexts."""
    sequences: list[tuple[Tokens, Tokens, Tokens, Tokens]] = field(default_factory=list)
    """For each choice, the ids of the opening marks, the preamble, the question and the answer."""
    cut: bool = False

    def write(self, task: Task) -> "Prompt":
        self.preamble = task.preamble(self.shots)
        self.asked = [task.ask(context, bool(self.preamble)) for context in self.question.contexts]
        return self


def spaced(answer: str) -> str:
    return answer if answer.startswith(" ") else " " + answer


def tokenize(prompts: list[Prompt], task: Task, tokenizer: Tokenizer, max_length: int | None) -> None:
    """Fill in `sequences`. What is too long loses its first shots, then its first tokens, never its answer."""
    while overlong := [prompt for prompt, length in _encode(prompts, tokenizer) if max_length and length > max_length]:
        assert max_length is not None
        prompts = [prompt for prompt in overlong if prompt.shots]
        for prompt in overlong:
            if prompt.shots:
                del prompt.shots[0]
                prompt.write(task)
            else:
                _cut(prompt, max_length)


def _encode(prompts: list[Prompt], tokenizer: Tokenizer) -> Iterator[tuple[Prompt, int]]:
    """Each prompt with the length of its longest sequence. Parts are encoded apart, so no token spans two."""
    # A SentencePiece tokenizer adds the space itself, and would make a token of a second one.
    takes_space = len(tokenizer.encode([" a"])[0]) == 1
    opening = np.array(tokenizer.opening, np.uint32)
    texts = []
    for prompt in prompts:
        answers = prompt.question.answers
        texts += [prompt.preamble, *prompt.asked, *(map(spaced, answers) if takes_space else answers)]
    runs = iter(tokenizer.encode(texts))
    for prompt in prompts:
        preamble = next(runs)
        contexts = list(islice(runs, len(prompt.asked)))
        ends = list(islice(runs, len(prompt.question.answers)))
        prompt.sequences = [(opening, preamble, context, end) for context in contexts for end in ends]
        yield prompt, len(opening) + len(preamble) + max(map(len, contexts)) + max(map(len, ends))


def _cut(prompt: Prompt, max_length: int) -> None:
    prompt.cut = True
    for choice, (*before, answer) in enumerate(prompt.sequences):
        if len(answer) >= max_length:
            raise Unusable(f"an answer of {len(answer)} tokens leaves no room for its question in {max_length}")
        nothing = answer[:0]
        prompt.sequences[choice] = (nothing, nothing, np.concatenate(before)[len(answer) - max_length :], answer)
