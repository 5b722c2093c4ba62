"""A package, so that a spawned process finds a test's module here and in no other `tests`."""
