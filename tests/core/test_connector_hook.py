"""A connector from a plugin, which uses the public API alone."""

from tests.core.test_cache_groups import alone
from tests.core.test_offload import SMALL, converse
from tests.support.oracle import assert_no_leak, tiny

PLUGIN = """
from core.plugins import ConnectorEntry, hookimpl

CORE_API = 2

@hookimpl
def core_connectors():
    yield ConnectorEntry("attic", "attic_halves:Worker", enabled=lambda settings: True)
"""

HALVES = """
from concurrent.futures import ThreadPoolExecutor

from msgspec import msgpack

from core.connectors import Page, SchedulerConnector, WorkerConnector

class Scheduler(SchedulerConnector):
    def __init__(self, context):
        self.submit, self.kept = context.submit, set()

    def evicted(self, pages):
        self.kept.update(page[:2] for page in pages)
        self.submit(msgpack.encode((False, pages)), None)

    def match(self, request):
        return lambda *key: key in self.kept

    def load(self, load):
        self.submit(msgpack.encode((True, load.pages)), lambda _: load.finish(load.pages))

    def stats(self):
        return {"attic_pages": len(self.kept)}

class Worker(WorkerConnector):
    def attach(self, pages):
        self.pages, self.kept, self.thread = pages, {}, ThreadPoolExecutor(1)
        return b""

    def scheduler_half(self, context, ranks):
        return Scheduler(context)

    def run(self, job, reply):
        loads, pages = msgpack.decode(job, type=tuple[bool, list[Page]])
        if loads:
            self.thread.submit(self.fill, pages, self.pages.fence(), reply)
        for page in () if loads else pages:
            self.kept[page[:2]] = self.thread.submit(self.pages.read(page.group, [page.page]))

    def fill(self, pages, fence, reply):
        fence()
        for page in pages:
            self.pages.write(page.group, [page.page], self.kept[page[:2]].result())
        reply(b"")
"""


def test_it_brings_evicted_pages_back_beside_another_connector(tiny_llama, install_plugin):
    solo = alone(tiny_llama)
    install_plugin("attic", PLUGIN, attic_halves=HALVES)
    with tiny(tiny_llama, kv_offloading_size=2**-15, **SMALL) as llm:  # five pages
        assert converse(llm, solo) <= 16
        stats = llm._engine.scheduler.stats.connectors
        assert stats["attic_pages"] > 0
        assert stats["offload_host_stored_bytes_total"] > 0
        assert_no_leak(llm)
