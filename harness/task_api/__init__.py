"""The interface that a task implements: Task, Stage and Context."""
