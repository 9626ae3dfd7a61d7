"""Images and volumes behind one interface. `inputs_of` chooses, and what uses the result need not ask."""

import io
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedwin.configs.data_schema import DataConfig
from fedwin.data.augmentation import MEAN, STD, VOLUME_MEAN, VOLUME_STD
from fedwin.data.cache import Cache, Decode, Decoded, cache_folder, decoding_code, digest, read_ahead
from fedwin.data.images.pixels import Opened, looks_like_mask
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import UnreadableImage, describe, open_image
from fedwin.data.listing import Store
from fedwin.data.masks import VOID, MaskReader, highest_class, values_at, without_void
from fedwin.data.remarks import GUESSES, MOST_LIKE_MASKS, Flag, Lost, Marked, Remark, Spacing
from fedwin.data.volumes.grid import STANDARD, VolumeSteps, oriented, sides
from fedwin.data.volumes.reader import MR_PERCENTILES, require_libraries
from fedwin.data.volumes.volume import Volume, Volumes, cut, draw_region, grey, patch_shape, preview, shown
from fedwin.data.walk import VolumeStore
from fedwin.errors import UserError

PREVIEW = 96  # the side, in pixels, of the slice that stands for a volume in checks and reports
THUMBNAIL = 320  # the same, of the picture that goes with a prediction

Part = tuple[int, np.ndarray]  # a site's number in its client, and rows of that site


class SiteFiles(NamedTuple):
    """The files of a site's listing, row for row."""

    site: str
    folder: str
    store: Store
    paths: list[str]
    masks: list[str]  # none, or a cell for each row
    contents: list[str]  # digests of their bytes

    def cached(self, cache: Cache, settings: object, shape: tuple[int, int], read: Decode) -> Decoded:
        """Return `read` of each row, from the cache if neither the files nor the `settings` have changed."""
        return cache.get(
            slot=digest([self.folder, self.site, settings]),
            state=digest(chain([decoding_code()], self.paths, self.masks, self.contents)),
            rows=len(self.paths),
            shape=(*shape, 4 if self.masks else 3),
            decode=read,
            title=f"Reading {self.site}",
        )


class TrainingRows(NamedTuple):
    """A site's `images` and `targets`, as `DeviceRows` or `Volumes`, and the rows that it trains on."""

    images: Any
    targets: Any
    train: np.ndarray


class Sample(NamedTuple):
    """What a prediction keeps of an input that it has read."""

    remarks: list[Remark]
    restore: Callable[[np.ndarray], np.ndarray]  # from probabilities to a mask on the file's own grid
    preview: Callable[[np.ndarray | None], tuple[Image.Image, np.ndarray]]  # a picture, and that mask on it
    affine: np.ndarray | None = None


# Each input of a group, or why it cannot be read; then what a model takes of those that can.
Group = tuple[list[Sample | UnreadableImage], np.ndarray | Volumes]


@dataclass(frozen=True)
class ImageInputs:
    """How images are decoded at a site, batched for training, and read for a prediction."""

    data: DataConfig

    levels = MEAN, STD  # with which `to_tensor` normalises values from 0 to 1
    may_mirror = True
    most_like_masks = MOST_LIKE_MASKS
    detail = "depths"  # the heading of what `described` gives beside the size
    caption = "As the model sees them, at {size} pixels, before augmentation."
    size_key = "data.image_size={0.image_size}"

    def store(self, listed: Store) -> Store:
        """Return the store that knows each row's files, given that of the listing's reader."""
        return listed

    def decode(self, files: SiteFiles, steps: Preprocessing) -> Decoded:
        """Decode a site through the cache, into a picture for each row with any mask as a fourth channel."""
        reader = MaskReader(files.site, files.masks, self.data, steps.frame)

        def read(row: int) -> tuple[np.ndarray, list[Remark]]:
            image = open_image(files.store.fetch(files.paths[row]), steps, may_guess=True)
            pixels, placement = steps.apply(image.picture, image.aspect)
            remarks = image.guesses + _if_like_mask(image.picture)
            if not files.masks:
                return pixels, remarks
            if image.spacing:
                remarks.append(Spacing(*placement.spacing(image.spacing)))
            whole, noticed = reader.read(files.masks[row], image)
            mask = placement.squared(whole, Image.Resampling.NEAREST)
            remarks += [*noticed, *map(Marked, classes_in(mask))]
            remarks += map(Lost, classes_in(whole) - classes_in(mask))
            return np.dstack([pixels, np.asarray(mask)]), remarks

        settings = steps, reader.settings if files.masks else None
        return files.cached(Cache(self.data.cache, self.data.decode_threads), settings, steps.shape, read)

    def images(self, decoded: Decoded) -> np.ndarray:
        """Return what a network reads of the decoded rows."""
        return decoded.pixels[..., :3]

    def masks(self, decoded: Decoded, keep_void: bool) -> np.ndarray:
        masks = decoded.pixels[..., 3]
        return without_void(masks) if Flag.VOID in decoded.remarks and not keep_void else masks

    def described(self, decoded: Decoded, sources: Iterable[Any]) -> list[tuple[str, str]]:
        """Return each row's size and depth, for `fedwin.check`."""
        with warnings.catch_warnings(action="ignore"):  # decoders remark on files that they read well
            return [(f"{width} x {height}", depth) for width, height, depth in map(describe, sources)]

    def training_batches(
        self, sites: list[TrainingRows], steps: list[list[Part]], seed: int, device: torch.device, apart: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each step's pixels and targets on `device`. With `apart`, no row affects another."""
        pixels = _each_step([site.images for site in sites], steps)
        return zip(pixels, _each_step([site.targets for site in sites], steps), strict=True)

    def groups(
        self, sources: Sequence[Any], steps: Preprocessing, size: int | None, threads: int, strict: bool
    ) -> Iterator[Group]:
        """Read inputs for a prediction, at most `size` at a time, or else all as one group."""

        def read(source: Any) -> tuple[Sample | UnreadableImage, bytes]:
            try:
                image = open_image(source, steps)
            except UnreadableImage as error:
                return error, b""
            pixels, placement = steps.apply(image.picture, image.aspect)
            small = partial(_image_preview, _thumbnail(image))
            return Sample(_if_like_mask(image.picture), placement.restored, small), pixels.tobytes()

        found, shape = read_ahead(read, sources, threads, size or threads), (-1, *steps.shape, 3)
        if size:
            while batch := list(islice(found, size)):
                samples, pixels = zip(*batch, strict=True)
                yield list(samples), np.frombuffer(b"".join(pixels), np.uint8).reshape(shape)
            return
        with tempfile.TemporaryFile() as file:  # all the pixels may not fit in memory
            every = []
            for sample, content in found:
                every.append(sample)
                file.write(content)
            file.flush()
            yield every, (np.memmap(file, "u1", "r") if file.tell() else np.empty(0, "u1")).reshape(shape)

    def require_images(self, refusal: str) -> None:
        """Raise `refusal` unless these are images."""

    def recorded(self, steps: Preprocessing) -> dict[str, Any]:
        """Return the preprocessing as an exported model records it."""
        return steps.to_dict()


@dataclass(frozen=True)
class VolumeInputs:
    """The same for `Volumes`, which hold their masks. Of the steps for images, only the window applies."""

    data: DataConfig

    levels = VOLUME_MEAN, VOLUME_STD
    may_mirror = False  # its sides are the patient's
    most_like_masks = 1.0
    detail = "voxels"
    caption = "One axial slice of each volume's first channel, as the model sees it, before augmentation."
    size_key = "data.volumes.spacing={0.volumes.spacing}"

    def store(self, listed: Store) -> Store:
        require_libraries()
        return VolumeStore(self.data.volume_channels)

    def decode(self, files: SiteFiles, steps: Preprocessing) -> Decoded:
        own, folder = VolumeSteps.of(self.data, steps.window), cache_folder(self.data.cache) / "volumes"
        meaning = values_at(files.site, files.masks, self.data)
        rows = zip(files.paths, files.masks or [""] * len(files.paths), files.contents, strict=True)
        volumes = Volumes([Volume(path, own, folder, cell, meaning, content) for path, cell, content in rows])
        highest = highest_class(self.data)

        def read(row: int) -> tuple[np.ndarray, list[Remark]]:
            volume = volumes.members[row]
            if highest is not None and (found := max(volume.classes, default=0)) > highest:
                raise UserError(f"The mask {volume.masks} holds class {found}, which data.structures lacks.")
            return preview(volume, PREVIEW), volume.remarks

        cache = Cache(self.data.cache, self.data.decode_threads or 1)  # each thread holds a whole volume
        decoded = files.cached(cache, (own, meaning, bool(files.masks), highest), (PREVIEW, PREVIEW), read)
        return replace(decoded, volumes=volumes[decoded.rows])

    def images(self, decoded: Decoded) -> Volumes:
        return decoded.volumes

    def masks(self, decoded: Decoded, keep_void: bool) -> Volumes:
        return decoded.volumes

    def described(self, decoded: Decoded, sources: Iterable[Any]) -> list[tuple[str, str]]:
        return [
            (sides(one.grid.shape[::-1]), f"{sides(one.grid.spacing[::-1])} mm, {one.stored.axes}")
            for one in decoded.volumes
        ]

    def training_batches(
        self, sites: list[TrainingRows], steps: list[list[Part]], seed: int, device: torch.device, apart: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each volume of a step gives one patch, at a new place. The next step's are cut meanwhile."""
        trained = [volume for site in sites for volume in site.images[site.train]]
        shape, masks = self.data.input_size if apart else patch_shape(trained), self.data.masks
        rng, foreground = np.random.RandomState(seed % 2**32), self.data.volumes.foreground if masks else 0

        def patch(volume: Volume) -> list[np.ndarray]:
            region = draw_region(volume, shape, foreground, rng)
            return [cut(array, region, shape) for array in [volume.image, *([volume.mask] if masks else [])]]

        def batch(parts: list[Part]) -> list[np.ndarray]:
            patches = [patch(volume) for site, rows in parts for volume in sites[site].images[rows]]
            return [np.stack(kind) for kind in zip(*patches, strict=True)]

        labels = iter(()) if masks else _each_step([site.targets for site in sites], steps)
        for arrays in read_ahead(batch, steps, threads=1, ahead=1):  # one thread keeps the draws in order
            pixels, *drawn = (torch.from_numpy(array).to(device) for array in arrays)
            yield pixels, drawn[0] if masks else next(labels)

    def groups(
        self, sources: Sequence[Any], steps: Preprocessing, size: int | None, threads: int, strict: bool
    ) -> Iterator[Group]:
        """Volumes come one at a time, or all together. Their voxels wait in a private folder."""
        if not all(isinstance(source, str | Path) for source in sources):
            raise UserError("A volume needs its affine: give its file, or a folder of DICOM slices.")
        own = VolumeSteps.of(self.data, steps.window)
        for paths in [[source] for source in sources] if size else [sources]:
            with tempfile.TemporaryDirectory() as folder:
                volumes = Volumes([Volume(str(path), own, Path(folder)) for path in paths])
                samples = [_volume_sample(volume, strict) for volume in volumes]
                yield samples, volumes[np.array([isinstance(one, Sample) for one in samples], bool)]

    def require_images(self, refusal: str) -> None:
        raise UserError(refusal)

    def recorded(self, steps: Preprocessing) -> dict[str, Any]:
        return asdict(VolumeSteps.of(self.data)) | {"axes": STANDARD, "mr_percentiles": MR_PERCENTILES}


Inputs = ImageInputs | VolumeInputs


def inputs_of(data: DataConfig) -> Inputs:
    """Choose between images and volumes."""
    return VolumeInputs(data) if data.volumes.enabled else ImageInputs(data)


def classes_in(mask: Image.Image) -> set[int]:
    """Return the classes that a mask shows, without the background."""
    return set(np.flatnonzero(mask.histogram()).tolist()) - {0, VOID}


def _if_like_mask(picture: Image.Image) -> list[Remark]:
    return [Flag.LIKE_A_MASK] if looks_like_mask(picture) else []


def _thumbnail(image: Opened) -> bytes:
    """Shrink an image, in its true proportions, to a JPEG: a method that adapts holds them all at once."""
    extent, content = (image.picture.width, image.picture.height * image.aspect), io.BytesIO()
    width, height = (max(1, round(side * min(1, THUMBNAIL / max(extent)))) for side in extent)
    small = image.picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
    small.save(content, "JPEG", quality=90)
    return content.getvalue()


def _image_preview(thumbnail: bytes, mask: np.ndarray | None) -> tuple[Image.Image, np.ndarray]:
    picture = Image.open(io.BytesIO(thumbnail)).convert("RGB")
    if mask is None:
        return picture, np.empty(0)
    scale = THUMBNAIL / max(picture.size)  # a small picture would be all outline
    picture = picture.resize((round(picture.width * scale), round(picture.height * scale)))
    return picture, np.asarray(Image.fromarray(mask).resize(picture.size, Image.Resampling.NEAREST))


def _volume_preview(volume: Volume, mask: np.ndarray | None) -> tuple[Image.Image, np.ndarray]:
    """Draw the axial slice where the mask, which is on the file's own grid, is fullest; or the middle one."""
    height, plane = 0.5, np.zeros((1, 1), np.uint8)
    if mask is not None and mask.any():
        turned = oriented(torch.from_numpy(mask)[None], volume.stored)[0][0].numpy()
        fullest = np.count_nonzero(turned, axis=(1, 2)).argmax()
        height, plane = (fullest + 0.5) / len(turned), turned[fullest]
    pixels = grey(volume.image[0, int(height * volume.shape[0])], volume.grid, THUMBNAIL)
    return Image.fromarray(pixels), shown(plane, volume.grid, THUMBNAIL, Image.Resampling.NEAREST)


def _volume_sample(volume: Volume, strict: bool) -> Sample | UnreadableImage:
    try:
        guesses = [GUESSES[remark] for remark in volume.remarks if remark in GUESSES]
    except UnreadableImage as error:
        return error
    if strict and guesses:
        return UnreadableImage(volume.path, guesses[0])
    return Sample(volume.remarks, volume.restored, partial(_volume_preview, volume), volume.stored.affine)


def _each_step(arrays: list[Any], steps: list[list[Part]]) -> Iterator[Tensor]:
    """Yield each step's rows, from one `DeviceRows` for each site."""
    by_site = [
        array.batches([rows for parts in steps for site, rows in parts if site == domain])
        for domain, array in enumerate(arrays)
    ]
    for parts in steps:
        pieces = [next(by_site[domain]) for domain, _ in parts]
        yield torch.cat(pieces) if len(pieces) > 1 else pieces[0]
