"""The same work, as other libraries do it. Those that are not installed are left out."""
