"""Other libraries' names and defaults, for any framework's arrays."""
