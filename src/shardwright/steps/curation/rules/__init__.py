"""The published rule sets of the `quality` step, and the words and lines that they count."""
