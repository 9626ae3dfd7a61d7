"""Pass a folder's images through a network once, with `transformers` alone: `bare_pass MODEL DIR`."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

files = sorted(Path(sys.argv[2]).rglob("*.jpg"))
model = AutoModel.from_pretrained(sys.argv[1], local_files_only=True).eval()
with torch.inference_mode():
    for start in range(0, len(files), 8):
        pictures = [Image.open(file).convert("RGB").resize((224, 224)) for file in files[start : start + 8]]
        model(torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255)
