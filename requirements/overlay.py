"""Run by the Makefile: `python overlay.py ENVIRONMENT`.

Pins this interpreter's torch and its kin in the environment's kept.txt. If the environment is
another one, it also gets to see this interpreter's packages. `venv --system-site-packages` would
not do, since vendors' containers keep theirs in a virtual environment.
"""

import re
import site
import sys
from importlib.metadata import distributions
from pathlib import Path

environment = Path(sys.argv[1]).resolve()
versions = {each.name: each.version for each in reversed(list(distributions())) if each.name}
if "torch" not in versions:
    sys.exit(f"VENV=system needs torch in {sys.executable}. Drop it, or name another with PYTHON=.")

if environment != Path(sys.prefix).resolve():
    (own,) = environment.glob("lib/python*/site-packages")
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
    (own / "system.pth").write_text("".join(lines))
    kept = r"torch|(pytorch[-_])?triton([-_]rocm)?|(amd[-_])?aiter"
else:
    kept = "torch"
pins = (f"{name}==={version}\n" for name, version in versions.items() if re.fullmatch(kept, name))
(environment / "kept.txt").write_text("".join(pins))
