"""Runs jobs side by side, times them one at a time, and keeps their results."""
