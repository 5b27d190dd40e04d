"""What a worker does with a planned chunk: assemble its rows, encode them, and leave a receipt."""
