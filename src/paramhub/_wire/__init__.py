"""Typed messages, and the connections that carry them. Nothing is parsed before the token is proved."""
