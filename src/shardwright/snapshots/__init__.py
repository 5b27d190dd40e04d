"""Snapshots: the inputs as one build sees them, divided into units and pieces."""
