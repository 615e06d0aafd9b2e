"""The deterministic simulation. `tools/simulate.py` says what it does, and runs it."""
