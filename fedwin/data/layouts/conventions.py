"""What the folder conventions of nnU-Net and Pascal VOC say beyond which file is a mask."""

from pathlib import Path

from fedwin.data.listing import some
from fedwin.data.volumes.names import is_nifti
from fedwin.errors import UserError


def by_convention(
    images: list[Path], masks: list[Path]
) -> tuple[list[Path], list[Path], dict[Path, str], list[str]]:
    """The images and masks to pair, the splits of some images, and notes on the files that are left out."""
    for image in images:
        if image.parent.name == "imagesTr" and image.stem.endswith("_0001") and not is_nifti(image.name):
            raise UserError(
                f"{image} is a second channel, and nnU-Net's channels are not joined. Save each case as one "
                "picture, or keep the first channel with data.exclude=[*_000[1-9].*]."
            )
    folders = {mask.parent for mask in masks}
    names, notes, splits = {folder.name for folder in folders}, [], {}
    others = {name for name in names if name.startswith("Segmentation")} - {"SegmentationClass"}
    if others and "SegmentationClass" in names:
        masks = [mask for mask in masks if mask.parent.name not in others]
        notes.append(f"read SegmentationClass, and not {some(sorted(others))} (data.mask_folder chooses).")
    if voc := {folder.parent for folder in folders if folder.name.startswith("SegmentationClass")}:
        listed = {
            (root, stem): side
            for root in voc
            for side in ("test", "val", "train")
            for stem in _listed(root, side)
        }
        splits = {image: listed.get((image.parent.parent, image.stem), "") for image in images}
    stems = {mask.stem for mask in masks}

    def is_unlabelled(image: Path) -> bool:
        """VOC has masks for few of its images, and nnU-Net's test images seldom come with any."""
        folder = image.parent.name
        if folder == "JPEGImages":
            return bool(voc) and image.stem not in stems
        return folder == "imagesTs" and "labelsTs" not in names

    if unlabelled := [image for image in images if is_unlabelled(image)]:
        notes.append(
            f"passed over images in {unlabelled[0].parent.name} that have no mask: {len(unlabelled)}."
        )
        images = [image for image in images if not is_unlabelled(image)]
    splits |= {image: "test" for image in images if image.parent.name == "imagesTs"}
    return images, masks, splits, notes


def _listed(root: Path, side: str) -> list[str]:
    file = root / "ImageSets" / "Segmentation" / f"{side}.txt"
    try:
        return file.read_text("utf-8-sig", "replace").split() if file.is_file() else []
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
