"""Saved models, checkpoints and deltas, in the format that docs/formats.md describes.

`folder` is the interface for the coordinator and the driver, and `parts` for whoever holds shards. Only `parts` needs
Numba.
"""
