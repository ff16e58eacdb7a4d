"""`python -m tests.parallel.two_hosts LAUNCHER FOLDER MODEL` serves a model across two network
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


def under_ray(folder, model, there):
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= QUIET | {"HOME": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    del os.environ["GLOO_SOCKET_IFNAME"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
    start += ["--disable-usage-stats", "--object-store-memory=100000000"]
    head = ["--head", "--port=6390", "--include-dashboard=false", f"--node-ip-address={FIRST}"]
    nodes = [
        [*start, *head],
        [*there, *start, f"--address={FIRST}:6390", f"--node-ip-address={SECOND}"],
    ]
    for index, command in enumerate(nodes):
        with (log := folder / f"ray-{index}.log").open("w") as sink:
            subprocess.Popen(
                command, stdout=sink, stderr=sink, env=os.environ | {"PYTHONUNBUFFERED": "1"}
            )
        wait_for(lambda: "runtime started" in log.read_text(), 120)
    os.environ["RAY_ADDRESS"] = f"{FIRST}:6390"
    with serve(folder, model, *FLAGS, "--distributed-executor-backend=ray") as server:
        seen = {"logprobs": ask(server), "seconds": cut(server, there)}
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(ask, server)
            time.sleep(float(os.environ.get("TESTS_OUTAGE_SECONDS", 2)))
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


def main(launcher, folder, model):
    try:
        scene = {"ray": under_ray, "torchrun": under_torchrun}[launcher]
        print(json.dumps(scene(Path(folder), model, second_host())))
    finally:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
