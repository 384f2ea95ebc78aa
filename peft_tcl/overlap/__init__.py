"""Tell the examples that a task has learned from those that can test it."""
