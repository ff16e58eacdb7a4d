"""`python overlay.py ENVIRONMENT [NAME...]`: keep this interpreter's torch safe from pip.

It pins torch, Triton and aiter, or only the packages named, in the environment's kept.txt. If the
environment is not this interpreter's own, it is created if need be, and sees this interpreter's
packages. `venv --system-site-packages` would not do that, since vendors' containers keep their
packages in a virtual environment.
"""

import re
import site
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

environment = Path(sys.argv[1]).resolve()
kept = "|".join(sys.argv[2:]) or r"torch|(pytorch[-_])?triton([-_]rocm)?|(amd[-_])?aiter"
versions = {each.name: each.version for each in reversed(list(distributions())) if each.name}
if "torch" not in versions:
    sys.exit(f"{sys.executable} has no torch. Install it, or name another Python with PYTHON=.")

if environment != Path(sys.prefix).resolve():
    if not (environment / "pyvenv.cfg").exists():
        venv.create(environment, symlinks=True)
    (own,) = environment.glob("lib/python*/site-packages")
    folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    (own / "system.pth").write_text("".join(lines))
pins = (f"{name}==={version}\n" for name, version in versions.items() if re.fullmatch(kept, name))
(environment / "kept.txt").write_text("".join(pins))
