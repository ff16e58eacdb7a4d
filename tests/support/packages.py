"""Plugin packages, installed by pip into a folder of their own."""

import os
import subprocess
import sys


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    """With no index, so it fails if a package needs anything to be looked up."""
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", *arguments, *flags)


def write_plugin(site, name, source, **modules):
    """Puts a plugin's modules in `site` as a wheel would, without the seconds that pip takes."""
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[core.plugins]\n{name} = {name}\n")
    if "CORE_API" not in source:
        source += "\nCORE_API = 1\n"
    for module, text in {name: source, **modules}.items():
        (site / f"{module}.py").write_text(text)


def seeing(site):
    """An environment in which what is in `site` is installed."""
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_tests(project, site, *flags):
    """Against what is installed: -P keeps the project's folder off the path."""
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    return run(*command, cwd=project, env=seeing(site) | {"PYTHONDONTWRITEBYTECODE": "1"})
