"""Deciding everything, on numbers alone: which record goes where in which chunk."""
