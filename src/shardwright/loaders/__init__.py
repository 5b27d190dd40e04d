"""Reading finished datasets for training: token batches, rows, and a position that resumes exactly."""
