"""The five assets of a recipe, and their checks: thin calls into the library."""
