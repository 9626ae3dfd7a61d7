"""Sites and their images: readers, splits, augmentation and the synthetic hospitals."""

from fedwin.data.checks.before_run import warn_of_data
from fedwin.data.checks.quick import quick_problems
from fedwin.data.federation import Federation, open_federation, open_site
from fedwin.data.fingerprints import same_data
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import instance_uid, read_image
from fedwin.data.labels import default_positive, match_classes, merge_classes
from fedwin.data.site import Site
from fedwin.data.splits import split_site
from fedwin.data.tensors import to_tensor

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
