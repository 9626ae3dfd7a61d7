"""The reading keys that hold at one site: its own, over the common ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedwin.configs.data_schema import DataConfig
from fedwin.data.labels import name_key

_MERGED = ("columns", "label_map", "mask_values")


def site_entries(setting: Mapping[Any, Any], site: str) -> dict[Any, Any]:
    """Of {key: value} and {site: {key: value}}, the entries for every site, then this site's own."""
    entries = {key: value for key, value in setting.items() if not isinstance(value, Mapping)}
    for name, own in setting.items():
        if isinstance(own, Mapping) and name_key(str(name)) == name_key(site):
            entries.update(own)
    return entries


def own_keys(data: DataConfig, site: str) -> dict[str, Any]:
    """What `data.sites.<site>` sets."""
    return site_entries(data.site_keys, site)


def keys_at(data: DataConfig, site: str) -> DataConfig:
    """`data` as if it had been written for this site alone."""
    own = own_keys(data, site)
    merged: dict[str, Any] = {
        key: site_entries(getattr(data, key), site) | own.get(key, {}) for key in _MERGED
    }
    return replace(data, **own | merged, sites=[], only=[])


def site_key(site: str, key: str) -> str:
    """As advice spells it."""
    return f"data.sites.{site}.{key}"
