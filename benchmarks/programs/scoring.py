"""A slow step and a cheap one in the same file, for `changed_steps` in scale.py."""

import time


def classify(record):
    """Keeps a core busy for 2 ms, as a small model would."""
    end = time.process_time() + 0.002
    while time.process_time() < end:
        pass
    return record | {"score": len(record["text"]) % 10}


def at_least(record, score):
    return record["score"] >= score
