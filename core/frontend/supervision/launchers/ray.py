"""The `ray` backend."""

import os
import secrets
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from core.engine.messages import FromEngine
from core.errors import StartupError, summarize
from core.frontend.supervision.launchers.base import LOOPBACK, RANK_MODULE, Launcher, RankHandle
from core.ipc.channels import Listener, dial
from core.ipc.leftovers import temporary_folder
from core.ipc.process import descendants, describe_exit, kill_on_exit, spawn
from core.parallel.layout import Place

_PLACEMENT_SECONDS = 60
# By default Ray reports its usage, and queries cloud metadata services.
_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _RankActor:
    """A Ray actor that holds one rank's resources, and runs the rank as its child process."""

    def locate(self, visibility: tuple[str, ...]) -> tuple[str, str, int | None]:
        """Return its node's id and address, and its GPU's index among the node's visible ones."""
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
        with suppress(PermissionError):  # Ray lowers its workers' priority
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        return spawn(RANK_MODULE, dial(*contact, rank, place), environment).wait()


@contextmanager
def _with_environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class RayLauncher(Launcher):
    """Starts each rank under a Ray actor, all in one placement group."""

    def __init__(
        self, world: int, visibility: tuple[str, ...], timeout: float, platform_is_auto: bool
    ) -> None:
        """`visibility` names the variables that select devices, such as CUDA_VISIBLE_DEVICES. It is
        empty if the ranks need no device."""
        self._world, self._visibility, self._timeout = world, visibility, timeout
        self._address = os.environ.get("RAY_ADDRESS")
        self._environment = {} if self._address else dict(os.environ)
        self._home = temporary_folder("core-ray-")
        before = descendants(os.getpid())
        self._ray = ray = self._connect()
        # Some of a local Ray's agents would linger for a minute after this process was killed.
        self._kill_ray_processes = kill_on_exit(descendants(os.getpid()) - before)

        if platform_is_auto and not visibility and ray.cluster_resources().get("GPU"):
            self.close()
            raise StartupError(
                "The Ray cluster has GPUs, and this host has none. Name the --platform."
            )
        resource = "GPU" if visibility else "CPU"
        if (available := ray.cluster_resources().get(resource, 0)) < world:
            self.close()
            raise StartupError(
                f"{world} ranks need a {resource} each, and the Ray cluster has {available:g}. Add "
                "nodes, or lower -tp, -pp or -dp."
            )
        self._bundle = {resource: 1}
        self._group = ray.util.placement_group([self._bundle] * world, strategy="PACK")
        if not self._group.wait(_PLACEMENT_SECONDS):
            self.close()
            raise StartupError(
                f"Ray has no {world} free {resource}s. See what holds them with `ray status`."
            )
        # The ranks of one stage communicate most, so consecutive ranks go on the same node.
        nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        self._bundles = sorted(nodes, key=lambda bundle: (nodes[bundle], bundle))
        self._ranks_per_node = Counter(nodes.values())
        self._nodes = [nodes[bundle] for bundle in self._bundles]

    def _connect(self) -> Any:
        local = not self._address or self._address.startswith((LOOPBACK, "localhost"))
        variables = _NO_TELEMETRY | (_ON_LOOPBACK if local else {})
        options: dict[str, Any] = {"address": self._address}
        if not self._address:
            # If this file is in its home, Ray skips its probes for a cloud provider.
            Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}")
            variables |= {"HOME": self._home.name, "RAY_worker_niceness": "0"}
            options = {"address": "local", "include_dashboard": False, "num_cpus": self._world}
            options |= {"_node_ip_address": LOOPBACK, "object_store_memory": 100 << 20}
        handler = signal.getsignal(signal.SIGTERM)
        with _with_environment(variables):
            try:
                import ray
            except ImportError:
                raise StartupError(
                    "Ray is not installed. Install core-llm's `ray` extra."
                ) from None
            self._started_ray = not ray.is_initialized()
            try:
                if self._started_ray:
                    ray.init(logging_level="warning", **options)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise StartupError(
                    f"Cannot reach Ray at {self._address or 'this host'}: {summarize(error)}. "
                    "Check RAY_ADDRESS, or unset it to start a local Ray."
                ) from None
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        return ray

    def launch(self, ranks: range, check: Callable[[], None]) -> list[RankHandle]:
        actors = {rank: self._actor(rank) for rank in ranks}
        try:
            return self._connect_ranks(actors, check)
        except BaseException as error:
            for actor in actors.values():
                self._ray.kill(actor)
            if isinstance(error, self._ray.exceptions.RayError):
                cause = str(error).strip().splitlines()[-1]
                raise StartupError(
                    f"Ray cannot start a rank: {cause} Check with `ray status` that its node is "
                    "up, and that Core is installed alike on every node."
                ) from None
            raise

    def close(self) -> None:
        if hasattr(self, "_group"):
            self._ray.util.remove_placement_group(self._group)
        if self._started_ray:
            self._ray.shutdown()
        self._kill_ray_processes()
        self._home.cleanup()

    def _actor(self, rank: int) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # Collectives need to see a node's other devices, which Ray would hide.
        keep_visible = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in self._visibility}
        options = {
            "num_cpus": self._bundle.get("CPU", 0),
            "num_gpus": self._bundle.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(
                self._group, self._bundles[rank]
            ),
            "runtime_env": {"env_vars": keep_visible} if keep_visible else None,
        }
        return self._ray.remote(_RankActor).options(**options).remote()

    def _connect_ranks(self, actors: dict[int, Any], check: Callable[[], None]) -> list[RankHandle]:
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
        located = dict(zip(actors, ray.get(asked), strict=True))
        own = ray.util.get_node_ip_address()
        multi_host = any(address != own for _, address, _ in located.values())
        address, secret = own if multi_host else LOOPBACK, secrets.token_hex(16)

        handles: dict[int, RankHandle] = {}
        with Listener(address, secret) as listener:
            runs = {}
            for rank, (node, _, device) in located.items():
                index = self._nodes[:rank].count(self._nodes[rank]) if device is None else device
                place = Place(index, self._ranks_per_node[node] or 1)
                contact = (address, listener.port, secret)
                runs[rank] = actors[rank].run.remote(contact, rank, place, self._environment)
            while len(handles) < len(actors):
                try:
                    greeting, channel = listener.accept(FromEngine, timeout=0.2)
                except TimeoutError:
                    ray.get(ray.wait(list(runs.values()), timeout=0)[0])  # raises if one has failed
                    wait()
                    continue
                rank, where = greeting.rank, channel.socket.getpeername()[0]
                wait_for_exit = partial(self._wait_for_exit, actors[rank], runs[rank])
                handles[rank] = RankHandle(
                    channel, greeting.place, where, channel.close, wait_for_exit
                )
        return [handles[rank] for rank in actors]

    def _wait_for_exit(self, actor: Any, run: Any) -> str:
        """A rank exits when its channel closes. If it is stuck, killing its actor kills it too."""
        try:
            return describe_exit(self._ray.get(run, timeout=10))
        except self._ray.exceptions.RayError:
            return "was lost with its Ray actor or node"
        finally:
            self._ray.kill(actor)
