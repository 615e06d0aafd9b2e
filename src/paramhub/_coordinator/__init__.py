"""The coordinator: it knows who is alive, decides which steps form a round, and puts every change in one order.

All but `service`, `loop`, `journal` and `disk` is a deterministic state machine with no socket, lock, file or clock.
Each part keeps its data in a `...State` struct, so that the whole state can be journalled.
"""
