"""Slow steps and a cheap one in the same file, for `changed_steps` and `one_file` in scale.py."""

import time

import numpy as np


def keep_busy(seconds):
    """As a small model would."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def embed(batch):
    keep_busy(0.0005 * len(batch["text"]))
    return batch | {"embedding": [np.full(384, len(text), np.float32) for text in batch["text"]]}


def classify(record):
    keep_busy(0.002)
    return record | {"score": len(record["text"]) % 10}


def at_least(record, score):
    return record["score"] >= score
