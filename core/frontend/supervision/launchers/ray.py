"""`ray`: an actor for each rank, in one placement group. An actor only holds the resources and
minds a child, which is the same worker as under any other launcher."""

import os
import secrets
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from core.engine.messages import FromEngine
from core.errors import StartupError, summarize
from core.frontend.supervision.launchers.base import LOOPBACK, WORKER, Launcher, Peer
from core.ipc.channels import Listener, dial
from core.ipc.process import descendants, describe_exit, kill_on_exit, spawn
from core.parallel.layout import Place

_PLACEMENT_SECONDS = 60
# Left alone, Ray reports its usage, and asks clouds' metadata services where it is.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Minder:
    def locate(self, visibility: tuple[str, ...]) -> tuple[str, str, int | None]:
        """Its node, that node's address, and which of the node's visible devices it was given."""
        import ray

        node = (ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        if not visibility:
            return *node, None
        own = str(ray.get_gpu_ids()[0])
        listed = next(
            (os.environ[name].split(",") for name in visibility if name in os.environ), []
        )
        return *node, listed.index(own) if own in listed else int(own)

    def run(
        self, contact: tuple[str, int, str], rank: int, place: Place, environment: dict[str, str]
    ) -> int:
        with suppress(PermissionError):  # Ray makes its workers yield to everything else
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        return spawn(WORKER, dial(*contact, rank, place), environment).wait()


@contextmanager
def _setting(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class RayLauncher(Launcher):
    def __init__(
        self, world: int, visibility: tuple[str, ...], timeout: float, guessed: bool
    ) -> None:
        """`visibility` is empty if ranks need no device, which may only be `guessed` from here."""
        self._world, self._visibility, self._timeout = world, visibility, timeout
        self._address = os.environ.get("RAY_ADDRESS")
        self._environment = {} if self._address else dict(os.environ)
        self._home = tempfile.TemporaryDirectory(prefix="core-ray-")
        before = descendants(os.getpid())
        self._ray = ray = self._connect()
        # Some of a local Ray's agents would linger for a minute after this process was killed.
        self._release = kill_on_exit(descendants(os.getpid()) - before)

        if guessed and not visibility and ray.cluster_resources().get("GPU"):
            self.close()
            raise StartupError(
                "The Ray cluster has GPUs, and this host has none. Name the --platform."
            )
        resource = "GPU" if visibility else "CPU"
        if (there := ray.cluster_resources().get(resource, 0)) < world:
            self.close()
            raise StartupError(
                f"{world} ranks need a {resource} each, and the Ray cluster has {there:g}. Add "
                "nodes, or lower -tp, -pp or -dp."
            )
        self._bundle = {resource: 1}
        self._group = ray.util.placement_group([self._bundle] * world, strategy="PACK")
        if not self._group.wait(_PLACEMENT_SECONDS):
            self.close()
            raise StartupError(
                f"Ray has no {world} free {resource}s. See what holds them with `ray status`."
            )
        # A stage's ranks talk most, so neighbours in rank should be neighbours in the cluster.
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        self._bundles = sorted(nodes, key=lambda bundle: (nodes[bundle], bundle))
        self._neighbours = Counter(nodes.values())
        self._nodes = [nodes[bundle] for bundle in self._bundles]

    def _connect(self) -> Any:
        local = not self._address or self._address.startswith((LOOPBACK, "localhost"))
        variables = _QUIET | (_ON_LOOPBACK if local else {})
        options: dict[str, Any] = {"address": self._address}
        if not self._address:
            # With this file in its home, Ray takes itself for configured and probes nothing.
            Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}")
            variables |= {"HOME": self._home.name, "RAY_worker_niceness": "0"}
            options = {"address": "local", "include_dashboard": False, "num_cpus": self._world}
            options |= {"_node_ip_address": LOOPBACK, "object_store_memory": 100 << 20}
        handler = signal.getsignal(signal.SIGTERM)
        with _setting(variables):
            try:
                import ray
            except ImportError:
                raise StartupError(
                    "Ray is not installed. Install core-llm's `ray` extra."
                ) from None
            self._owns = not ray.is_initialized()
            try:
                if self._owns:
                    ray.init(logging_level="warning", **options)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise StartupError(
                    f"Cannot reach Ray at {self._address or 'this host'}: {summarize(error)}. "
                    "Check RAY_ADDRESS, or unset it to start a local Ray."
                ) from None
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        return ray

    def launch(self, ranks: range, check: Callable[[], None]) -> list[Peer]:
        actors = {rank: self._actor(rank) for rank in ranks}
        try:
            return self._gather(actors, check)
        except BaseException as error:
            for actor in actors.values():
                self._ray.kill(actor)
            if isinstance(error, self._ray.exceptions.RayError):
                cause = str(error).strip().splitlines()[-1]
                raise StartupError(
                    f"Ray cannot start a rank: {cause} Install Core alike on every node."
                ) from None
            raise

    def close(self) -> None:
        if hasattr(self, "_group"):
            self._ray.util.remove_placement_group(self._group)
        if self._owns:
            self._ray.shutdown()
        self._release()
        self._home.cleanup()

    def _actor(self, rank: int) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # Collectives need to see a node's other devices, which Ray would hide.
        unhidden = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in self._visibility}
        options = {
            "num_cpus": self._bundle.get("CPU", 0),
            "num_gpus": self._bundle.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(
                self._group, self._bundles[rank]
            ),
            "runtime_env": {"env_vars": unhidden} if unhidden else None,
        }
        return self._ray.remote(_Minder).options(**options).remote()

    def _gather(self, actors: dict[int, Any], check: Callable[[], None]) -> list[Peer]:
        ray, deadline = self._ray, time.monotonic() + self._timeout

        def wait() -> None:
            check()
            if time.monotonic() > deadline:
                raise StartupError(
                    "Ray did not start every rank within --load-timeout. See `ray status`."
                )

        asked = [actor.locate.remote(self._visibility) for actor in actors.values()]
        while ray.wait(asked, num_returns=len(asked), timeout=0.2)[1]:
            wait()
        located, own = (
            dict(zip(actors, ray.get(asked), strict=True)),
            ray.util.get_node_ip_address(),
        )
        spread = any(address != own for _, address, _ in located.values())
        address, secret = own if spread else LOOPBACK, secrets.token_hex(16)

        peers: dict[int, Peer] = {}
        with Listener(address, secret) as listener:
            runs = {}
            for rank, (node, _, device) in located.items():
                index = self._nodes[:rank].count(self._nodes[rank]) if device is None else device
                place = Place(index, self._neighbours[node] or 1)
                contact = (address, listener.port, secret)
                runs[rank] = actors[rank].run.remote(contact, rank, place, self._environment)
            while len(peers) < len(actors):
                try:
                    greeting, channel = listener.accept(FromEngine, timeout=0.2)
                except TimeoutError:
                    ray.get(ray.wait(list(runs.values()), timeout=0)[0])  # raises if one has failed
                    wait()
                    continue
                rank, where = greeting.rank, channel.socket.getpeername()[0]
                fate = partial(self._fate, actors[rank], runs[rank])
                peers[rank] = Peer(channel, greeting.place, where, channel.close, fate)
        return [peers[rank] for rank in actors]

    def _fate(self, actor: Any, run: Any) -> str:
        """A rank that was hung up on exits, and its actor reaps it. A stuck one dies with that."""
        try:
            return describe_exit(self._ray.get(run, timeout=10))
        except self._ray.exceptions.RayError:
            return "was lost with its Ray actor or node"
        finally:
            self._ray.kill(actor)
