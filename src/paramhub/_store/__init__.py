"""Rows and blocks in memory, and the compiled loops over them. Nothing here knows of sockets or threads."""
