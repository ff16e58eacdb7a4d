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


def seeing(site):
    """An environment in which what is in `site` is installed."""
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_tests(project, site, *flags):
    """Against what is installed: -P keeps the project's folder off the path."""
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
    return run(*command, cwd=project, env=seeing(site) | {"PYTHONDONTWRITEBYTECODE": "1"})
