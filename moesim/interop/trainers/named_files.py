"""Files that a config names."""

import os
from pathlib import Path

from moesim.base.files import locate
from moesim.interop.trainers.config import Origin


def find_named(origin: Origin) -> Path | None:
    """From the config's folder; from the current one, as the trainer would; or beside the config by its last name."""
    name, folder = str(origin.value).strip().replace("\\", "/"), origin.path.parent
    places = (locate(name, folder), locate(name, Path()), locate(Path(name).name, folder))
    return next((path for path in places if os.path.isfile(path)), None)
