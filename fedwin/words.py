"""Numbers in sentences, and when two spellings are one name."""

import re
import unicodedata
from functools import lru_cache

_WHOLE = re.compile(r"([+-]?[0-9]+)[.,]0{1,2}|([+-]?[0-9]+)\.0+")
DIGITS = re.compile(r"[0-9]{1,18}")
INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\0\u200b\u200e\u200f\u2060\ufeff]")


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """As in "1 round" and "1,200 rounds". Give `plural` where an s will not do."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def tidy(text: str) -> str:
    """Without stray spaces, and with a whole number's `.0` taken off."""
    text = " ".join(unicodedata.normalize("NFC", INVISIBLE.sub("", text)).split())
    whole = _WHOLE.fullmatch(text)
    return (whole[1] or whole[2]) if whole else text


@lru_cache(maxsize=4096)
def name_key(text: str) -> str:
    """Equal for two spellings of one name: case, spacing, underscores and leading zeros do not count."""
    key = tidy(unicodedata.normalize("NFKC", text).replace("_", " ")).casefold() or tidy(text)
    return str(int(key)) if DIGITS.fullmatch(key) else key
