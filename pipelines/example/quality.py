"""The example's filter."""


def is_prose(record: dict[str, str], min_words: int) -> bool:
    """Keep running text; drop stray notes and tables of figures."""
    words = record["text"].split()
    return len(words) >= min_words and sum(word.isalpha() for word in words) > len(words) / 2
