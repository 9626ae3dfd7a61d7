"""What earlier releases offered, forwarded to where it is now. Nothing in fedwin needs it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# (the old package, the new one): its modules, as `old:new` where the name changed too.
_MOVES = {
    ("", ".federation"): "protocol",
    ("", ".runtime.grpc"): "kits",
    (".clients", ".clients"): "job:instruction",
    (".data", ".data.checks"): "checks:quick contact_sheet",
    (".data", ".data.images"): "images:reader dicom dicom_jpeg pixels preprocessing",
    (".data", ".data.layouts"): "layouts:public archives cifar folders mask_folders people:market1501",
    (".data", ".data.masks"): "masks:values",
    (".data", ".data.synthetic"): "synthetic:hospitals fundus",
    (".data", ".data.tables"): "headings locate manifest sheets",
    (".kits", ".runtime.grpc.kits"): "certificates folder server site",
    (".nn", ".compat"): "rectifiers:layers",
    (".results", ".analysis"): "bootstrap groups intervals",
    (".results", ".federation"): "bank tensors",
    (".results", ".reports"): "curves mask_files plotting report:html table",
    (".results", ".store"): "checkpoint image_scores predictions_file run_folder summary",
    (".results", ".store.bundle"): "bundle:predictor bundle_files:files bundle_model:network "
    "description:metadata familiarity model_card onnx_file site_model",
    (".results.report", ".reports.html"): "examples figures inside page run site study",
    (".results.study", ".analysis"): "analysis:study",
    (".results.study", ".reports"): "chart:study_chart tables:study_tables",
    (".results.study", ".store"): "folder:study_folder runs:study_runs",
    (".strategies", ".federation"): "aggregation:aggregators",
    (".strategies", ".methods"): "episodes:fedwin",
    (".runtime", ".runtime.grpc"): "fleet_client fleet_server flower greeting resident superlink",
    (".runtime", ".runtime.local"): "in_process launch placement processes warm_up worker",
    (".runtime", ".runtime.ray"): "carried_files ray_actors:actors ray_session:session",
}
MODULES = {
    f"fedwin{old}.{name.split(':')[0]}": f"fedwin{new}.{name.split(':')[-1]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}
_EMPTIED = ("fedwin.results", "fedwin.results.study")


class MovedModules(MetaPathFinder, Loader):
    """Imports an old path as the very module that took its place.

    It is asked first: in an updated clone, an old folder's `__pycache__` would pass for a package.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        gone = name in _EMPTIED or (name in MODULES and not MODULES[name].startswith(f"{name}."))
        return ModuleSpec(name, self, is_package=True) if gone else None

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES.get(module.__name__):
            moved = importlib.import_module(new)
            if hasattr(moved, "__path__"):  # its own path would load each submodule a second time
                vars(module).update({name: getattr(moved, name) for name in getattr(moved, "__all__", ())})
            else:
                sys.modules[module.__name__] = moved


def former_module(package: str) -> Callable[[str], Any]:
    """The `__getattr__` of a package that has the name of a released module."""

    def forward(name: str) -> Any:
        if name.startswith("_") or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(MODULES[package]), name)

    return forward


def former_names(**names: Any) -> Callable[[str], Any]:
    """The `__getattr__` of a module whose classes or functions were released under these names."""

    def forward(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return names[name]

    return forward
