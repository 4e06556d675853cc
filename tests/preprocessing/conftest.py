"""The fixtures that read a table, shared with the tests of `io`."""

from tests.io.conftest import get_suggestions, read, read_with_suggestion, study

__all__ = ["get_suggestions", "read", "read_with_suggestion", "study"]
