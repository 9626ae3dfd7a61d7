"""Finding the images in a folder, and the files that make up each volume, among whatever else lies there."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fedwin.configs.declared import (
    DATASET_FILE,
    MASK_WORD,
    SEQUENCE_FILE,
    SEQUENCES,
    VOLUME_SUFFIX,
    Declared,
)
from fedwin.data.images import dicom
from fedwin.data.images.dicom import HEAD_BYTES, starts_as_dicom
from fedwin.data.images.reader import RAW_AND_SLIDE_SUFFIXES, VOLUMES_HINT
from fedwin.data.listing import Passed, Store
from fedwin.data.volumes.headers import files_of
from fedwin.errors import UserError

CHANNEL_MARK = ";"  # in a path, between the files of several sequences

FORMATS = "NIfTI, NRRD, MetaImage or MGH"
CONTOURS = "DICOM contours (RTSTRUCT), which a tool such as plastimatch must first turn into NIfTI masks"

_NIFTI = re.compile(r".*\.nii(\.gz)?", re.IGNORECASE | re.DOTALL)
_VOLUME = re.compile(rf"(.*?){VOLUME_SUFFIX}", re.IGNORECASE | re.DOTALL)
_VOXELS = re.compile(r".*\.img(\.gz)?", re.IGNORECASE | re.DOTALL)  # beside a .hdr, or else DICOM
_CHANNEL = re.compile(rf"(.*)_(\d{{4}})({VOLUME_SUFFIX})", re.IGNORECASE | re.DOTALL)  # nnU-Net's names

PICTURE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "bmp", "webp", "gif", "jp2"}
    | {"ppm", "pgm", "pbm", "pnm"}
)
IMAGE_SUFFIXES = PICTURE_SUFFIXES | {"j2k", "j2c", "jpx", "jpf", "dcm", "dicom", "ima"}
NO_IMAGE = "folders with no readable image"

_NOTE_SUFFIXES = frozenset(
    {"txt", "md", "rtf", "doc", "docx", "pdf", "csv", "tsv", "xls", "xlsx", "json", "xml", "yaml", "html"}
    | {"ini", "log", "db", "lnk", "bak", "tmp", "part", "py", "ipynb"}
)
_JUNK = frozenset({"__macosx", "dicomdir", "@eadir", "$recycle.bin", "system volume information", "icon\r"})
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")
_MASK_FOLDER = re.compile(r"(.*[_ -])?masks|mask|attention[_ -]maps?|ground[_ -]?truths?", re.IGNORECASE)
_WITH_MASKS = re.compile(
    r"((.*[_ -])?(and|with|without|no)[_ -]|.*[&+] ?)[a-z]+", re.IGNORECASE
)  # images_and_masks
_MASK = re.compile(r".*[_ .-]mask([_ -]?\d+)?|mask([_ -].*|\d*)", re.IGNORECASE)
_MASK_OF = re.compile(r"(.+)[_ .-](seg|segmentation|gt)([_ -]?\d+)?", re.IGNORECASE)
_VOLUME_MASK = re.compile(
    rf"(.*[_ .-])?{MASK_WORD}([_ -]?\d+)?|(seg|segmentation|labels?)([_ .-].*|\d+)", re.IGNORECASE
)


def is_nifti(name: str) -> bool:
    return bool(_NIFTI.fullmatch(name))


def is_volume_file(name: str) -> bool:
    """Whether this is the name of a file that holds a volume or its header."""
    return bool(_VOLUME.fullmatch(name))


def holds_voxels(path: str) -> bool:
    """Whether a file is read as a volume and is not DICOM. Of a .hdr and its .img, either will do."""
    return is_volume_file(path) or (bool(_VOXELS.fullmatch(path)) and not dicom.kind_of(path))


def is_later_channel(path: str, channels: int) -> bool:
    """With one channel, case_0001 is another case."""
    found = _CHANNEL.fullmatch(path) if channels > 1 else None
    if found and int(found[2]):
        return os.path.exists(f"{found[1]}_0000{found[3]}")  # noqa: PTH110
    return channels > 1 and _sequences_of(path)[0] != path


def parts_of(path: str, channels: int) -> list[str]:
    """The files or series' folders that hold its channels, in order."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a long name)
        return path.split(CHANNEL_MARK)
    parts, found = [path], _CHANNEL.fullmatch(path)
    if found and channels > 1 and not int(found[2]):
        while Path(later := f"{found[1]}_{len(parts):04d}{found[3]}").exists():
            parts.append(later)
    return _sequences_of(path) if channels > 1 and not found else parts


def _sequences_of(path: str) -> list[str]:
    """Return the files whose names differ from this one's only in the sequence, as BraTS names them."""
    if not (found := SEQUENCE_FILE.fullmatch(path)):
        return [path]
    files = []
    for name in SEQUENCES:
        spellings = name, name.upper(), name.capitalize(), name.title()
        paths = (f"{found['case']}{spelt}{found['suffix']}" for spelt in spellings)
        files.append(path if name == found["sequence"].lower() else next(filter(os.path.exists, paths), ""))
    return [*filter(None, files)]


def channel_names(parts: list[str], declared: Declared) -> list[str]:
    """Return what a volume's channels are called, by its `dataset.json` or else by its files' names."""
    if len(parts) == 1:
        return declared.channels
    numbers = [int(found[2]) for found in map(_CHANNEL.fullmatch, parts) if found]
    if len(numbers) == len(parts) and max(numbers) < len(declared.channels):
        return [declared.channels[number] for number in numbers]
    names = [found["sequence"] for found in map(SEQUENCE_FILE.fullmatch, parts) if found]
    return names if len(names) == len(parts) else declared.channels


def files_in(folder: str) -> list[str]:
    with os.scandir(folder) as found:
        return sorted(entry.path for entry in found if entry.is_file() and not entry.name.startswith("."))


def is_slice(path: str) -> bool:
    """DICOM, unless it says that it is something else, such as a report, a dose or an index."""
    try:
        if is_volume_file(path) or not dicom.is_dicom(path):
            return False
    except (OSError, ValueError):
        return False
    kind = dicom.kind_of(path)
    if kind in dicom.SEGMENTATIONS:
        return False
    return not kind or "Storage" not in kind.name or "Image Storage" in kind.name


def first_slice(path: str) -> str:
    """Return the file by which a folder's series is known, and any other path as it is."""
    with suppress(OSError):
        return next(filter(is_slice, files_in(path)), path)
    return path


def _with_voxels(path: str) -> list[str]:
    with suppress(OSError, ValueError):  # reading it gives the cause
        return files_of(path)
    return [path]


class VolumeStore(Store):
    """A volume may be many files."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def files(self, path: str) -> list[str]:
        try:
            parts = parts_of(path, self.channels)
            each = (files_in(part) if Path(part).is_dir() else _with_voxels(part) for part in parts)
            return [file for files in each for file in files]
        except OSError:
            return [path]

    def mask_files(self, path: str) -> list[str]:
        """Segments may take their classes from a `dataset.json`. NIfTI has none."""
        return (
            [path] if is_nifti(path) else [*_with_voxels(path), str(Path(path).parent.parent / DATASET_FILE)]
        )


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def stem_of(name: str) -> str:
    """Without its image extensions, doubled ones too."""
    if found := _VOLUME.fullmatch(name):
        name = found[1]
    while suffix_of(name) in IMAGE_SUFFIXES:
        name = name.rpartition(".")[0]
    return name


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are kept, so that a folder keeps the name that the user gave it."""
    return Path(os.path.normpath(Path.cwd() / os.path.expanduser(path)))  # noqa: PTH111


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's files and folders by name, without hidden ones and what operating systems leave."""
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if not e.name.startswith((".", "~$")) and e.name.lower() not in _JUNK]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def inside(root: Path, *names: str) -> Path:
    """Past the archive's own top folders, so that a user may name them or their parent."""
    if not root.is_dir():
        raise UserError(f"{root} must be the data set's folder.")
    inner = [Path(entry.path) for entry in entries(root) if is_folder(entry) and entry.name.lower() in names]
    return inside(inner[0], *names) if inner else root


def _starts_as_image(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError:
        return False
    return head.startswith(_SIGNATURES) or starts_as_dicom(head)


def holds_only(kind: re.Pattern[str], folder: str) -> bool:
    """Whether a folder's name is of this kind, and does not merely end so."""
    return bool(kind.fullmatch(folder)) and not _WITH_MASKS.fullmatch(folder)


def is_excluded(path: str, patterns: Iterable[str], root: Path | str = "") -> bool:
    """A pattern of `data.exclude` matches the end of a path, or of a folder in it that lies below `root`.

    A pattern without a `/` is one name. In any other, a `*` may reach across folders.
    """
    path = re.split(f"{CHANNEL_MARK}(?=/)", path)[-1]  # each sequence's path repeats the root
    names, above = (str(one).replace(os.sep, "/").casefold().split("/") for one in (path, root))
    start = len(os.path.commonprefix([names, above]))  # noqa: RUF071  (of names)
    return any(
        fnmatchcase("/" + ("/".join(names[: end + 1]) if "/" in pattern else names[end]), f"*/{pattern}")
        for pattern in (pattern.strip("/").casefold() for pattern in patterns)
        for end in range(start, len(names))
    )


def is_mask(stem: str, stems: set[str]) -> bool:
    other = _MASK_OF.fullmatch(stem)
    return bool(_MASK.fullmatch(stem) or (other and other[1] in stems))


def volume_masks(paths: Iterable[str]) -> set[str]:
    """Return the masks among the volumes of one folder. A word such as `seg` counts where some lack it."""
    stems = {path: stem_of(Path(path).name) for path in paths}
    every = {*stems.values()}
    worded = {path for path, stem in stems.items() if _VOLUME_MASK.fullmatch(stem)}
    bare = {path for path, stem in stems.items() if re.fullmatch(MASK_WORD, stem.lower())}
    return (worded if len(worded) < len(stems) else bare) | {
        path
        for path, stem in stems.items()
        if is_mask(stem, every) or path.lower().endswith(".seg.nrrd") or _is_segmentation(path)
    }


def _is_segmentation(path: str) -> bool:
    return not is_volume_file(path) and dicom.kind_of(path) in dicom.SEGMENTATIONS


def _volumes_in(folder: Path, files: list[str], passed: Passed, with_masks: bool) -> list[str]:
    """Return the volumes among a folder's files. The folder stands for the slices of a series."""
    volumes = [*filter(is_volume_file, files)]
    used = {file for path in volumes for file in _with_voxels(path)}
    rest = [file for file in files if file not in used]
    series = _series_in(folder, rest)
    for file in rest if with_masks or not series else ():  # looking at every slice takes time
        if (kind := dicom.kind_of(file)) in dicom.SEGMENTATIONS:
            volumes.append(file)
        elif kind == dicom.STRUCTURE_SET:
            passed[CONTOURS, ""] += 1
        elif not series:
            passed[f"files that are neither {FORMATS} nor DICOM slices", ""] += 1
    masks = set() if with_masks else volume_masks([*series, *volumes]) - {str(folder)}
    passed.update(("masks", "") for _ in masks)
    return [path for path in (*series, *volumes) if path not in masks]


def _series_in(folder: Path, files: list[str]) -> list[str]:
    """Return the folder if it holds slices, or the files if each holds the frames of a whole series."""
    if not (first := next(filter(is_slice, files), None)):
        return []
    if dicom.text_of(first, "NumberOfFrames") in ("", "0", "1"):
        return [str(folder)]
    slices = [*filter(is_slice, files)]
    are_whole = len({dicom.text_of(file, "SeriesInstanceUID") for file in slices}) == len(slices)
    return slices if are_whole else [str(folder)]


def _is_note(name: str) -> bool:
    return suffix_of(name) in _NOTE_SUFFIXES or name.endswith("~")


def walk(
    folder: Path, passed: Passed, above: tuple[Path, ...] = (), *, with_masks: bool = False, channels: int = 0
) -> Iterator[str]:
    """The paths of the images under `folder`, following links. `passed` counts what else was seen.

    With `channels`, they are those of volumes that have so many: files, and folders of DICOM slices.
    """
    real = folder.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        passed["links to a folder above", ""] += 1
        return
    found = entries(folder)
    stems = {stem_of(entry.name) for entry in found}
    volumes: list[str] = []
    if channels:
        files = [entry.path for entry in found if not (is_folder(entry) or _is_note(entry.name))]
        volumes = _volumes_in(folder, files, passed, with_masks)
    listed = {path for path in volumes if not is_later_channel(path, channels)}
    if str(folder) in listed:
        yield str(folder)
    for entry in found:
        suffix = suffix_of(entry.name)
        if is_folder(entry):
            if not with_masks and holds_only(_MASK_FOLDER, entry.name):
                passed["folders of masks", entry.name] += 1
                continue
            count = 0
            for path in walk(
                Path(entry.path), passed, (*above, real), with_masks=with_masks, channels=channels
            ):
                count += 1
                yield path
            if not count and not above:  # it may be a site
                passed[NO_IMAGE, entry.name] += 1
            elif not count and len(above) == 1:  # or a class
                passed[f"sub{NO_IMAGE}", f"{folder.name}/{entry.name}"] += 1
        elif entry.path in listed:
            yield entry.path
        elif channels or _is_note(entry.name):
            continue
        elif is_volume_file(entry.name):
            passed[f"NIfTI files and other volumes ({VOLUMES_HINT})", ""] += 1
        elif suffix in RAW_AND_SLIDE_SUFFIXES:
            passed[f"cameras' raw files or whole slides (.{suffix})", ""] += 1
        elif suffix in IMAGE_SUFFIXES or (Path(entry.path).is_file() and _starts_as_image(entry.path)):
            if not with_masks and is_mask(stem_of(entry.name), stems):
                passed["masks", ""] += 1
            else:
                yield entry.path
        elif not Path(entry.path).exists():
            passed["broken links", ""] += 1
        elif suffix:
            passed[f"files of no readable image format (.{suffix})", ""] += 1
