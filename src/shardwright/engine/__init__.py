"""The engine: `build.py` runs the five stages, and each stage has a package. docs/architecture.md is the tour."""
