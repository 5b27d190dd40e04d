"""Looking after an output: what `plan`, `inspect`, `verify`, `diff` and `gc` do."""
