"""Patches one module at a time, without Dynamo.

A candidate module's code is run on symbolic tensors (`sandbox`, `symbolic`). That gives a graph
for each way through it (`trace`), and a guard on all else that it read (`guards`). The graphs'
regions become our ops, and the rest is written out as it was (`program`). A subclass runs the
result for as long as the guards hold (`subclass`, `programs`).
"""
