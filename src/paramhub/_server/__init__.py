"""A server: it holds replicas of shards, stages what clients send, applies the log and answers reads.

`state.ServerState` and what it uses are plain objects with no socket or lock. `service` runs them in threads.
"""
