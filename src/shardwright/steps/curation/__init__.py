"""Steps that clean a corpus of text."""
