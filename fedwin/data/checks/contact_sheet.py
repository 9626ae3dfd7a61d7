"""A picture of what the model will see: a row for each site, a block for each class, or images with masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import match_classes, merge_classes
from fedwin.data.site import Site

_TILE, _GAP, _BLOCK_GAP, _NAMES, _HEADING = 96, 3, 14, 150, 26
_COLUMNS, _MOST_CLASSES, _MOST_SITES = 12, 20, 200
_FRAME = "#b0b8c4"  # around each tile, so that a white one shows
_MASK_COLOURS = ("#00e5ff", "#ffe600", "#ff2bd6", "#39ff14", "#ff7a00", "#7a5cff", "#ff3131", "#ffffff")


def _rows_of(site: Site, blocks: list[str]) -> list[np.ndarray]:
    if site.has_masks:
        return [np.arange(len(site))]
    if site.findings:
        shown = site.table[site.findings].to_numpy() == 1
        return [np.flatnonzero(column) for column in (*shown.T, ~shown.any(axis=1))][: len(blocks)]
    places = match_classes(site.table["label"], blocks)
    return [np.flatnonzero(places == place) for place in range(len(blocks))]


def _examples(site: Site, rows: np.ndarray, count: int) -> list[int]:
    """Choose rows evenly, but with one of each rare remark: an odd file is the one to look at."""
    odd = sorted((held for held in site.decoded.remarks.values() if 2 * len(held) <= len(site)), key=len)
    firsts = [row for held in odd for row in site.table_rows(held[:1]) if row in rows][: count // 2]
    rest = np.setdiff1d(rows, firsts)
    spread = np.linspace(0, len(rest) - 1, min(count - len({*firsts}), len(rest))).astype(int)
    return sorted({*firsts, *rest[spread].tolist()})


def _tile(pixels: np.ndarray) -> Image.Image:
    method = Image.Resampling.NEAREST if len(pixels) < _TILE else Image.Resampling.BICUBIC
    return ImageOps.pad(Image.fromarray(np.array(pixels)), (_TILE, _TILE), method, "white")


def _colour(number: int) -> str:
    return _MASK_COLOURS[(number - 1) % len(_MASK_COLOURS)]


def _overlaid(pixels: np.ndarray, mask: np.ndarray) -> Image.Image:
    painted = pixels.astype(np.float32)
    for number in np.unique(mask[mask > 0]).tolist():
        colour = np.array(ImageColor.getrgb(_colour(number)))
        painted[mask == number] = 0.4 * painted[mask == number] + 0.6 * colour
    return _tile(painted.astype(np.uint8))


def contact_sheet(sites: Sequence[Site], preprocessing: Preprocessing) -> Image.Image:
    """Draw the sheet. A gap is a class that the site lacks, and a mask is laid over a copy of its image."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    has_masks = any(site.has_masks for site in sites)
    classes = merge_classes(site.classes for site in sites) or [""]
    if sites[0].findings:
        classes = [*sites[0].findings, "none of these"]
    blocks, shown = [""] if has_masks else classes[:_MOST_CLASSES], sites[:_MOST_SITES]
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
    for number in range(1, min(max(len(site.classes) for site in sites), _COLUMNS + 1)) if has_masks else ():
        left = _NAMES + (number - 1) * pitch
        pen.rectangle((left, 7, left + 12, 19), _colour(number), "black")
        write(f"class {number}", left + 18, _HEADING // 2, _TILE - 18)
    for line, site in enumerate(shown):
        top, (images, masks) = _HEADING + line * pitch, site.previews(preprocessing)
        write(site.name, 8, top + _TILE // 2, _NAMES - 16)
        for place, rows in enumerate(_rows_of(site, blocks)):
            tiles = []
            for row in _examples(site, rows, examples // 2 if has_masks else examples):
                tiles.append(_tile(images[row]))
                if masks is not None:
                    tiles.append(_overlaid(images[row], masks[row]))
            for column, tile in enumerate(tiles):
                left = _NAMES + place * block_width + column * pitch
                pen.rectangle((left - 1, top - 1, left + _TILE, top + _TILE), _FRAME)
                sheet.paste(tile, (left, top))
    height, width = preprocessing.shape
    caption = sites[0].inputs.caption.format(size=height if height == width else f"{height} x {width}")
    if has_masks:
        caption += " Each image, then its mask laid over it."
    if len(shown) < len(sites):
        caption += f" {len(shown)} of {len(sites)} sites."
    if len(blocks) < len(classes) and not has_masks:
        caption += f" {len(blocks)} of {len(classes)} classes."
    write(caption, _NAMES, sheet.height - _HEADING // 2, sheet.width - _NAMES)
    return sheet
