"""Finding the file that holds a header's voxels. A header may name no file outside its own folder."""

import mmap
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

NRRD, META_IMAGE = (".nrrd", ".nhdr"), (".mha", ".mhd")

_LONGEST_HEADER = 1 << 20
_PAIR = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE | re.DOTALL)
_NRRD_END = re.compile(rb"\n\r?\n")
_NRRD_FILE = re.compile(rb"[\r\n]\s*data ?file:(?!=)([^\r\n]*)", re.IGNORECASE)
_META_KEY = b"ElementDataFile"
_META_FILE = re.compile(_META_KEY + rb"[ \t]*[=:]([^\r\n]*)")
_META_PACKED = re.compile(rb"CompressedData[ \t]*[=:][ \t]*[Tt1]")
_PIECE = 1 << 14  # bytes, which unpack to at most a thousand times as many
_INSIDE = ("LOCAL", "Local", "local")
_PLAIN_NAME = re.compile(r"(\./)?[\w(\[][^:\\\x00-\x1f]*")
_DAMAGED = "its header is truncated or damaged; copy it again"


def pair_of(path: str) -> tuple[str, str]:
    """Return the .hdr and the .img of which `path` is one. Any other file is both."""
    if not (found := _PAIR.fullmatch(path)):
        return path, path
    is_header = found[2].lower() == "hdr"
    wanted = "img" if is_header else "hdr"
    names = (f"{found[1]}.{suffix}{end}" for suffix in (wanted, wanted.upper()) for end in ("", ".gz"))
    if not (other := next(filter(os.path.isfile, names), None)):
        raise ValueError(f"its {Path(found[1]).name}.{wanted} is missing; put the two in one folder")
    return (path, other) if is_header else (other, path)


def files_of(path: str) -> list[str]:
    """Return a volume's file, then the other file that is read with it, if there is one."""
    if not path.lower().endswith((*NRRD, *META_IMAGE)):
        return [*dict.fromkeys([path, *pair_of(path)])]
    if not Path(path).is_file():
        raise ValueError("it is missing, or no file")
    with Path(path).open("rb") as file:
        start = file.read(_LONGEST_HEADER)
    if path.lower().endswith(NRRD):
        header, *rest = _NRRD_END.split(start, maxsplit=1)
        if not rest and len(start) == _LONGEST_HEADER:
            raise ValueError(_DAMAGED)
        return [path, *(_beside(path, os.fsdecode(name.strip())) for name in _NRRD_FILE.findall(header))]
    if not (found := _META_FILE.search(start)):
        raise ValueError(_DAMAGED)
    name = os.fsdecode(found[1].strip())
    return [path] if name in _INSIDE else [path, _beside(path, name)]


def check_header(path: str) -> None:
    """Refuse a NRRD or MetaImage file that would make ITK read any file but those of `files_of`."""
    files_of(path)
    if path.lower().endswith(META_IMAGE):  # ITK may pass over the key's first line, and obey a second
        with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(_META_KEY, content.find(_META_KEY) + 1) >= 0:
                raise ValueError("its header has ElementDataFile twice; export it again")


def is_whole(path: str, size: int) -> bool:
    """Whether a MetaImage's compressed voxels unpack to `size` bytes. ITK reads damaged ones as noise."""
    with Path(path).open("rb") as file:
        start = file.read(_LONGEST_HEADER)
    if not ((last := _META_FILE.search(start)) and _META_PACKED.search(start, 0, last.start())):
        return True
    voxels, stream, count = files_of(path)[-1], zlib.decompressobj(zlib.MAX_WBITS | 32), 0  # zlib or gzip
    with Path(voxels).open("rb") as file, suppress(zlib.error):
        file.seek(start.find(b"\n", last.end()) + 1 if voxels == path else 0)
        while count <= size and not stream.eof and (piece := file.read(_PIECE)):
            count += len(stream.decompress(piece))
    return stream.eof and count == size


def _beside(header: str, name: str) -> str:
    if name.upper().startswith(("LIST", "SKIPLIST")) or "%" in name:
        raise ValueError("its voxels lie in a list of files; save it as one file, such as .mha or .nrrd")
    folder = Path(header).parent
    homes = Path(os.path.realpath(folder)), Path(os.path.realpath(header)).parent  # the header may be a link
    is_plain = _PLAIN_NAME.fullmatch(name) and ".." not in Path(name).parts
    if not (is_plain and {*homes} & {*Path(os.path.realpath(folder / name)).parents}):
        raise ValueError(
            f"its header takes the voxels from {name[:80]!r}, which is outside its own folder; "
            "put that file beside it, and give only its name there"
        )
    if not (folder / name).is_file():
        raise ValueError(f"its voxels' file {name} is missing; put the two in one folder")
    return str(folder / name)
