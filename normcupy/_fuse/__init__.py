"""`fuse`: traces a user's function to a formula, and runs that as one op."""
