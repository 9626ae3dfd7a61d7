"""Predict a folder with a `DataLoader` of two workers and a bundle's model: `data_loader BUNDLE DIR OUT`."""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import fedwin
from fedwin.data import to_tensor


class Photographs(Dataset):
    def __init__(self, files: list[Path], shape: tuple[int, int]) -> None:
        self.files, self.shape = files, shape

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(Image.open(self.files[index]).convert("RGB").resize(self.shape[::-1]))


bundle, files = fedwin.load(sys.argv[1], device="cpu"), sorted(Path(sys.argv[2]).iterdir())
model, loader = bundle.view(), DataLoader(Photographs(files, bundle.preprocessing.shape), 16, num_workers=2)
with torch.no_grad():
    chances = torch.cat([model(to_tensor(batch, "cpu")).softmax(1) for batch in loader])
with Path(sys.argv[3]).open("w", newline="") as table:
    csv.writer(table).writerows([file, *row] for file, row in zip(files, chances.tolist(), strict=True))
