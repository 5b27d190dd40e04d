"""What every other package builds on: errors, ids, records, storage, and the user's code."""
