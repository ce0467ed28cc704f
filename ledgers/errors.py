"""The error for a record that fails verification, or that forbids a step."""


class RecordError(Exception):
    """The record is invalid or differs from the lock. The message names the file or difference."""
