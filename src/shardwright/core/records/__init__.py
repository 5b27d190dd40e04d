"""Records as Python values and as Arrow tables, and the exact conversions between them."""
