"""Runs a test's worker in two processes."""

import os

import torch


def _work_and_exit(rank, worker, *arguments):
    worker(rank, *arguments)
    # gloo's threads can outlive the group, and one that wakes while Python shuts down aborts.
    os._exit(0)


def on_two_ranks(worker, *arguments):
    torch.multiprocessing.spawn(_work_and_exit, (worker, *arguments), nprocs=2)
