"""Fashion-MNIST (Xiao et al. 2017), from its idx files."""

import argparse
import gzip
from pathlib import Path

import torch
from torch import Tensor

from examples.fashion_mnist import FOLDER


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fashion-mnist",
        type=Path,
        default=FOLDER,
        metavar="FOLDER",
        help="its idx files (default: where Debian's dataset-fashion-mnist puts them)",
    )


def read(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """The images as bytes, and their labels. The split is "train" or "t10k"."""
    files = (folder / f"{split}-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    images, labels = (torch.frombuffer(bytearray(gzip.decompress(f.read_bytes())), dtype=torch.uint8) for f in files)
    return images[16:].view(-1, 1, 28, 28), labels[8:].long()
