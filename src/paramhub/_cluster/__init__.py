"""`Cluster`: the driver's view, and the processes behind it."""
