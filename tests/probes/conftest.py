import numpy as np
import pytest
from PIL import Image

import fedwin

SITES = ("a", "b", "c", "new")


def picture(rng, site, spot):
    pixels = rng.normal(120, 12, (32, 32, 3)) + 4 * np.eye(4, 3)[SITES.index(site)]
    pixels[10:22, 10:22, 0] += spot * rng.uniform(60, 130)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(autouse=True)
def no_downloads(request, monkeypatch):
    def offline(*arguments, **keys):
        raise ConnectionError("there is no internet")

    if "real" not in request.node.name:
        monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Four sites of 40 images. The class `spot` has a red square in the middle."""
    root, rng = tmp_path_factory.mktemp("spots") / "images", np.random.default_rng(0)
    for site in SITES:
        for number in range(40):
            path = root / site / ("spot" if number % 2 else "clear") / f"{number:02}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(rng, site, number % 2).save(path)
    return root


@pytest.fixture(scope="session")
def common(images, backbone):
    keys = "held_out=[new] workers=1 device=cpu data.val_fraction=0.3 data.image_size=16 rounds=1"
    return [f"data.path={images}", f"probe.model={backbone}", *keys.split()]


@pytest.fixture(scope="session")
def probed(common, tmp_path_factory):
    """`probed("key=value", ...)` is a finished run of `method=probe`. Equal arguments share one."""
    runs = {}

    def run(*keys):
        if keys not in runs:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("fedwin.workflows.run.write_run_report", lambda *_, **__: None)
                runs[keys] = fedwin.run(*common, "method=probe", *keys, out=tmp_path_factory.mktemp("run"))
        return runs[keys]

    return run
