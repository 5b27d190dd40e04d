"""Text to token ids, and what the steps `tokenize`, `chat` and `few_shot` share."""
