"""What decoding notices about a row. The cache keeps it, and `checks.decoded` says what it may mean."""

LIKE_A_MASK = "like a mask"
SPACING = "spacing "  # then the height and width, in mm, of a pixel that the model sees

UNPLACED = "unplaced"
NOT_FINITE = "not finite"
LIKE_CT = "like CT"
UNLIKE_CT = "unlike CT"

MEANS = "means "  # then a mask's value or colour, and the class that it was read as
LOST = "lost "  # then a class that the mask has, and no longer has once it is resized
INVERTED = "inverted"
SOFT_EDGE = "soft edge"
TURNED = "turned"
VOID = "void"
RESAMPLED = "resampled"

# Readings that would be a guess. Each stops a command, with the key that settles it.
NO_DEPTH = "no depth"
TOO_DEEP = "too deep"
NO_RANGE = "no range"
PAGES = "pages"
FRAMES = "frames"
NOT_CT = "not CT"
DOUBTS = {
    NO_DEPTH: "it has more than 8 bits, and its brightness depends on how many it uses; give them, such as "
    "12 or 16, in data.bit_depth (bit_depth= for predict)",
    TOO_DEEP: "its values lie far above the given depth; correct data.bit_depth (bit_depth= for predict)",
    NO_RANGE: "its values have no usual range; give that as data.window=[centre,width] (window= for predict)",
    PAGES: "it has several pages; save each as a file, or set data.frame=first (frame= for predict)",
    FRAMES: "it has several frames; choose one with data.frame=middle or first (frame= for predict)",
    LIKE_CT: "it looks like CT, and would be scaled as MRI; CT needs a run with data.volumes.channels=[ct], "
    "and other data with negative values [other]",
    NOT_CT: "it has no negative Hounsfield unit, so it does not look like CT; correct data.volumes.channels, "
    "or give the range of its values as data.window=[centre,width] (window= for predict)",
}
