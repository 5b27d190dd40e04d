"""ARC-Easy, WinoGrande and GSM8K, where they lie in ../shared/data.

Elsewhere the same tests run on made-up records of the same layout and size, so that no machine leaves them out.
"""

import json
import random
import string
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "shared" / "data"


def records_of(name):
    if (file := FOLDER / f"{name}.jsonl").is_file():
        return list(map(json.loads, file.read_bytes().splitlines()))
    chance = random.Random(name)

    def text(most):
        lengths = chance.choices(range(1, 6), k=chance.randint(most // 4, most))
        return " ".join("".join(chance.choices(string.ascii_lowercase, k=length)) for length in lengths)

    record = {
        "arc_easy": lambda: {"query": text(40), "choices": [text(8) for _ in range(4)], "gold": chance.randrange(4)},
        "winogrande": lambda: {
            "context_options": [text(20), text(20)],
            "continuation": text(8),
            "gold": chance.randrange(2),
        },
        "gsm8k_test": lambda: {"question": text(50), "answer": text(100)},
    }[name]
    return [record() for _ in range(1300)]
