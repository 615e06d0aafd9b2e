"""A server: it holds shards, stages what clients send, applies the log and answers reads."""
