import pytest

from tests.parallel.conftest import models

__all__ = ["models"]


@pytest.fixture(scope="module", autouse=True)
def _tcp_on_loopback():
    """On one host UCX would otherwise use shared memory, where a read never waits on its peer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_TLS", "tcp")
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("NIXL_TELEMETRY_ENABLE", "n")
        for name in ("VLLM_NIXL_SIDE_CHANNEL_HOST", "NIXL_ETCD_ENDPOINTS"):
            patch.delenv(name, raising=False)
        yield
