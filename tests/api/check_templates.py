"""`python -m tests.api.check_templates FILE...`: send random conversations through chat templates.

The tests' own templates only imitate real ones. This checks the same rules on any Jinja file.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.api.histories import check_rules
from tests.api.mock_engine import mock_server, write_checkpoint


def first_failure(template, seeds):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock_server(write_checkpoint(Path(folder), template)) as server,
    ):
        try:
            check_rules(server, range(seeds))
        except AssertionError as failure:
            return repr(failure)
    return None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=20, help="conversations for each protocol")
    options, status = parser.parse_args(arguments), 0
    for file in options.files:
        failure = first_failure(file.read_text(), options.seeds)
        print(f"{file}: {failure or 'ok'}", flush=True)
        status |= bool(failure)
    return status


if __name__ == "__main__":
    sys.exit(main())
