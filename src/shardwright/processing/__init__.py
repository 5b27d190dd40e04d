"""What a worker does with raw records: read them, run the steps, and stage the results."""
