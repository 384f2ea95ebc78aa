"""Sort logs that have no labels into tasks."""
