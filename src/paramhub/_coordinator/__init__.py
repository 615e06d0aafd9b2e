"""The coordinator: it knows who is alive, decides which steps form a round, and puts every change in one order."""
