"""Finding the images in a folder, and the files that make up each volume, among whatever else lies there."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fedwin.data.images import dicom
from fedwin.data.images.dicom import HEAD_BYTES, starts_as_dicom
from fedwin.data.images.reader import RAW_AND_SLIDE_SUFFIXES, VOLUMES_HINT
from fedwin.data.listing import Passed, Store
from fedwin.errors import UserError

CHANNEL_MARK = ";"  # in a path, between the files of several sequences

_NIFTI = re.compile(r"(.*)\.nii(\.gz)?", re.IGNORECASE | re.DOTALL)
_CHANNEL = re.compile(r"(.*)_(\d{4})(\.nii(?:\.gz)?)", re.IGNORECASE | re.DOTALL)  # nnU-Net's names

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


def is_nifti(name: str) -> bool:
    return bool(_NIFTI.fullmatch(name))


def without_nifti(name: str) -> str:
    return found[1] if (found := _NIFTI.fullmatch(name)) else name


def is_later_channel(path: str, channels: int) -> bool:
    """With one channel, case_0001 is another case."""
    found = _CHANNEL.fullmatch(path) if channels > 1 else None
    return bool(found and int(found[2]) and os.path.exists(f"{found[1]}_0000{found[3]}"))  # noqa: PTH110


def parts_of(path: str, channels: int) -> list[str]:
    """The NIfTI files or series' folders that hold its channels, in order."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a long name)
        return path.split(CHANNEL_MARK)
    parts, found = [path], _CHANNEL.fullmatch(path)
    if found and channels > 1 and not int(found[2]):
        while Path(later := f"{found[1]}_{len(parts):04d}{found[3]}").exists():
            parts.append(later)
    return parts


def files_in(folder: str) -> list[str]:
    with os.scandir(folder) as found:
        return sorted(entry.path for entry in found if entry.is_file() and not entry.name.startswith("."))


def is_slice(path: str) -> bool:
    """DICOM, unless it says that it is something else, such as a report, a dose or an index."""
    try:
        if is_nifti(path) or not dicom.is_dicom(path):
            return False
    except (OSError, ValueError):
        return False
    with suppress(Exception):  # reading its series reports the damage
        kind = dicom.header_of(path, ["Modality"]).file_meta.MediaStorageSOPClassUID
        return "Storage" not in kind.name or "Image Storage" in kind.name
    return True


class VolumeStore(Store):
    """A volume may be many files."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def files(self, path: str) -> list[str]:
        try:
            parts = parts_of(path, self.channels)
            return [file for part in parts for file in (files_in(part) if Path(part).is_dir() else [part])]
        except OSError:
            return [path]


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def stem_of(name: str) -> str:
    """Without its image extensions, doubled ones too."""
    name = without_nifti(name)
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


def is_excluded(path: str, patterns: Iterable[str]) -> bool:
    """A pattern of `data.exclude` matches the end of a path, or a folder in it."""
    path = path.replace(os.sep, "/").casefold()
    return any(fnmatchcase(f"{path}/", f"*/{pattern.strip('/').casefold()}/*") for pattern in patterns)


def is_mask(stem: str, stems: set[str]) -> bool:
    other = _MASK_OF.fullmatch(stem)
    return bool(_MASK.fullmatch(stem) or (other and other[1] in stems))


def walk(
    folder: Path, passed: Passed, above: tuple[Path, ...] = (), *, with_masks: bool = False, channels: int = 0
) -> Iterator[str]:
    """The paths of the images under `folder`, following links. `passed` counts what else was seen.

    With `channels`, they are those of volumes that have so many: NIfTI files, and folders of DICOM slices.
    """
    real = folder.resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        passed["links to a folder above", ""] += 1
        return
    found = entries(folder)
    stems = {stem_of(entry.name) for entry in found}
    is_series = bool(channels) and any(is_slice(entry.path) for entry in found)
    if is_series:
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
        elif suffix in _NOTE_SUFFIXES or entry.name.endswith("~"):
            continue
        elif is_nifti(entry.name):
            if not channels:
                passed[f"NIfTI files ({VOLUMES_HINT})", ""] += 1
            elif not with_masks and is_mask(stem_of(entry.name), stems):
                passed["masks", ""] += 1
            elif not is_later_channel(entry.path, channels):
                yield entry.path
        elif channels:
            if not is_series:
                passed["files that are neither NIfTI nor DICOM slices", ""] += 1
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
