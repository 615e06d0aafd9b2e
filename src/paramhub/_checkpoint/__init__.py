"""The saved format, which docs/formats.md describes."""
