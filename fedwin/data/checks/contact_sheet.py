"""A picture of what the model will see: a row for each site, a block for each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import match_classes, merge_classes
from fedwin.data.site import Site

_TILE, _GAP, _BLOCK_GAP, _NAMES, _HEADING = 96, 3, 14, 150, 26
_COLUMNS, _MOST_CLASSES, _MOST_SITES = 12, 20, 40


def _rows_of(site: Site, blocks: list[str]) -> list[np.ndarray]:
    if site.findings:
        return [np.flatnonzero(site.table[finding] == 1) for finding in blocks]
    places = match_classes(site.table["label"], blocks)
    return [np.flatnonzero(places == place) for place in range(len(blocks))]


def contact_sheet(sites: Sequence[Site], preprocessing: Preprocessing) -> Image.Image:
    """Examples are spread evenly through each class. A gap is a class that the site lacks."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    classes = sites[0].findings or merge_classes(site.classes for site in sites) or [""]
    blocks, shown = classes[:_MOST_CLASSES], sites[:_MOST_SITES]
    examples, pitch = max(1, _COLUMNS // len(blocks)), _TILE + _GAP
    block_width = examples * pitch + _BLOCK_GAP
    sheet = Image.new("RGB", (_NAMES + len(blocks) * block_width, 2 * _HEADING + len(shown) * pitch), "white")
    pen = ImageDraw.Draw(sheet)

    def write(text: str, left: int, middle: int, width: int) -> None:
        text = text.encode(errors="replace").decode()[:200]
        while font.getlength(text) > width:
            text = text[:-2] + "…"
        pen.text((left, middle), text, "black", font, anchor="lm")

    for place, name in enumerate(blocks):
        write(name, _NAMES + place * block_width, _HEADING // 2, block_width - _BLOCK_GAP)
    for line, site in enumerate(shown):
        top, images = _HEADING + line * pitch, site.images(preprocessing)
        write(site.name, 8, top + _TILE // 2, _NAMES - 16)
        for place, rows in enumerate(_rows_of(site, blocks)):
            for column, pick in enumerate(
                np.linspace(0, len(rows) - 1, min(examples, len(rows))).astype(int)
            ):
                method = Image.Resampling.NEAREST if images.shape[1] < _TILE else Image.Resampling.BICUBIC
                tile = Image.fromarray(images[rows[pick]]).resize((_TILE, _TILE), method)
                sheet.paste(tile, (_NAMES + place * block_width + column * pitch, top))
    caption = f"As the model sees them, at {preprocessing.image_size} pixels, before augmentation."
    if len(blocks) < len(classes) or len(shown) < len(sites):
        caption += f" {len(shown)} of {len(sites)} sites, {len(blocks)} of {len(classes)} classes."
    write(caption, _NAMES, sheet.height - _HEADING // 2, sheet.width - _NAMES)
    return sheet
