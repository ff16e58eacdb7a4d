"""How test files are divided among xdist's workers."""

from xdist.scheduler import LoadFileScheduling

SHARES_SERVERS = "tests/api/"
SLOWEST = (SHARES_SERVERS, "tests/parallel/", "tests/plugins/triton_kernels/")
"""These start first, so that no worker is left alone with a long file at the end."""


class Scheduling(LoadFileScheduling):
    """A file goes to one worker, and so do all the files that share the session's servers."""

    def _split_scope(self, nodeid):
        return SHARES_SERVERS if nodeid.startswith(SHARES_SERVERS) else super()._split_scope(nodeid)
