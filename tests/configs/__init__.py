"""The shapes of real models, for tests that plan or compile them at full size.

Each module here has a dict `SHAPES`, from a model's name to the keys of config.json that decide its
memory and kernels. Token ids, epsilons and whatever else no test depends on are left out.
"""

import json
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

SHAPES = {
    name: shape
    for module in pkgutil.iter_modules(__path__)
    for name, shape in import_module(f"{__name__}.{module.name}").SHAPES.items()
}


@cache
def _root():
    return TemporaryDirectory(prefix="core-configs-")


def config_folder(name):
    """A folder that holds only this model's config.json. It lasts until the process ends."""
    folder = Path(_root().name, name)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder


def model_argument(model):
    """What to give a command: the folder of one of these shapes, or any other model as it is."""
    return str(config_folder(model) if model in SHAPES else model)
