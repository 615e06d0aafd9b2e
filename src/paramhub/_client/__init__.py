"""`Worker`, `Table` and `Tensor`, and the sessions through which they reach their shards."""
