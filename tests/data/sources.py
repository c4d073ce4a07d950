"""Sources whose examples carry their own numbers."""

import multiprocessing
import threading
import time
from collections import Counter

import torch
from torch.utils.data import DataLoader, Dataset


class Numbered(Dataset):
    def __init__(self, count, delay=0, broken=None):
        self.count, self.delay, self.broken = count, delay, broken

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if number == self.broken:
            raise KeyError(f"example {number} is broken")
        if self.delay:
            time.sleep(self.delay)
        return torch.full((3,), float(number)), number


def numbered(count=40, batch_size=4, delay=0, kind=DataLoader, **settings):
    return kind(Numbered(count, delay), batch_size, **settings)


def ids(batches):
    return [numbers.tolist() for _, numbers in batches]


def uses(steps):
    return Counter(number for step in steps for number in step)


def background():
    """The loaders' threads, and this process's children."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("kiln-echo")]
    return {*threads, *multiprocessing.active_children()}
