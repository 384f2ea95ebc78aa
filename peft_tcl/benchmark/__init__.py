"""Running a method over a stream of tasks, and summarising its scores."""
