"""Comparing texts by their words, for near-duplicates and for `decontaminate`."""
