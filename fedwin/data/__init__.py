"""Sites and their images: readers, splits, augmentation and the synthetic hospitals."""

from fedwin.data.augmentation import to_tensor
from fedwin.data.cache import same_data
from fedwin.data.checks import quick_problems, warn_of_data
from fedwin.data.federation import Federation, open_federation, open_site
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import instance_uid, read_image
from fedwin.data.labels import default_positive, match_classes, merge_classes
from fedwin.data.site import Site
from fedwin.data.splits import split_site

__all__ = [
    "Federation",
    "Preprocessing",
    "Site",
    "default_positive",
    "instance_uid",
    "match_classes",
    "merge_classes",
    "open_federation",
    "open_site",
    "quick_problems",
    "read_image",
    "same_data",
    "split_site",
    "to_tensor",
    "warn_of_data",
]
