"""Whole models: a few layers of each at real widths, with random weights."""
