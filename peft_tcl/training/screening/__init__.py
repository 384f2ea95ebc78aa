"""Say what is wrong with a task's logs, and keep the wrong calls among them from being learned."""
