"""Train the bundled example's byte-level BPE tokenizer on the example's own text.

The trainers are in tokenizers 0.x, which scripts/setup/transformers.sh installs:

    PYTHONPATH=.tools/transformers .venv/bin/python scripts/train_example_tokenizer.py
"""

# The stubs in .venv are those of tokenizers 1.0.
# mypy: disable-error-code="attr-defined"

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

EXAMPLE = Path(__file__).parent.parent / "pipelines" / "example"


def main() -> None:
    files = sorted(EXAMPLE.glob("raw/*.jsonl"))
    texts = [json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(EXAMPLE / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
