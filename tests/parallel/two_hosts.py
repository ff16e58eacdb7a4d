"""`python -m tests.parallel.two_hosts SCENE FOLDER MODEL` serves a model across two network
namespaces, cuts the link between them, and prints what it saw as JSON.

It must itself be run in a new namespace, which is the first host. Neither has a route out.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from tests.parallel.scenes import QUIET, ask
from tests.support.processes import serve, wait_for

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
FLAGS = [
    "--skip-tokenizer-init",
    "--max-num-seqs=4",
    "--dtype=float32",
    "-tp=2",
    "--step-timeout=8",
]
LOST = "has not answered"
# `ray start` joins no cluster under the settings that keep Ray from probing outside addresses.
RAY_NODE = f"""
import os, sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams

head = sys.argv[1] == "{FIRST}"
role = dict(gcs_server_port=6390) if head else dict(gcs_address=os.environ["RAY_ADDRESS"])
options = dict(num_cpus=1, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False)
node = Node(RayParams(node_ip_address=sys.argv[1], node_manager_port=0, **options, **role), head)
print("node started")
while node.all_processes["raylet"][0].process.poll() is None:
    time.sleep(0.5)
node.kill_all_processes(check_alive=False)  # Ray gave it up, so do what a service manager would
os.execv(sys.executable, sys.orig_argv)
"""


def ip(arguments, on=()):
    subprocess.run([*on, "ip", *arguments.split()], check=True)


def second_host():
    """Make the second namespace, and return the prefix that runs a command there."""
    assert not subprocess.check_output(["ip", "route"]), "this namespace has routes"
    holder = subprocess.Popen(["unshare", "--net", "sleep", "900"])
    own = Path("/proc/self/ns/net").readlink()
    wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
    there = ["nsenter", "--net", f"--target={holder.pid}"]
    ip(f"link add first type veth peer name second netns {holder.pid}")
    for device, address, on in (("first", FIRST, ()), ("second", SECOND, there)):
        ip(f"address add {address}/24 dev {device}", on)
        ip(f"link set {device} up", on)
    ip("link set lo up", there)
    return there


def cut(server, there):
    """Cut the link, and return the seconds until the server names the lost rank."""
    ip("link set second down", there)
    began = time.monotonic()
    wait_for(lambda: LOST in server.log.read_text())
    return round(time.monotonic() - began, 1)


def under_ray(folder, model, there, until_dead=False):
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= QUIET | {"HOME": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["RAY_ADDRESS"] = f"{FIRST}:6390"
    for address, on in ((FIRST, ()), (SECOND, there)):
        with (log := folder / f"ray-{address}.log").open("w") as sink:
            subprocess.Popen(
                [*on, sys.executable, "-u", "-c", RAY_NODE, address], stdout=sink, stderr=sink
            )
        wait_for(lambda: "node started" in log.read_text(), 120)
    with serve(folder, model, *FLAGS, "--distributed-executor-backend=ray") as server:
        seen = {"logprobs": ask(server), "seconds": cut(server, there)}
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(ask, server)
            if until_dead:
                wait_for(lambda: "Ray cannot start a rank" in server.log.read_text())
            ip("link set second up", there)
            seen["resumed"] = waiting.result()
    return seen | {"log": server.log.read_text()}


def under_torchrun(folder, model, there):
    def torchrun(node):
        where = [
            "--nnodes=2",
            f"--node-rank={node}",
            f"--master-addr={FIRST}",
            "--master-port=6391",
        ]
        return [sys.executable, "-m", "torch.distributed.run", *where, "-m", "core"]

    other = subprocess.Popen([*there, *torchrun(1), "serve", model, *FLAGS])
    with serve(folder, model, *FLAGS, command=torchrun(0)) as server:
        seen = {"logprobs": ask(server), "seconds": cut(server, there)}
        seen["statuses"] = [server.process.wait(120), other.wait(120)]  # with the link still down
    return seen | {"log": server.log.read_text()}


def main(name, folder, model):
    try:
        scenes = {"ray": under_ray, "torchrun": under_torchrun}
        scene = (scenes | {"ray-node-dies": partial(under_ray, until_dead=True)})[name]
        print(json.dumps(scene(Path(folder), model, second_host())))
    finally:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
