"""Giving a dataset to others: its card, and its upload to the Hugging Face Hub."""
