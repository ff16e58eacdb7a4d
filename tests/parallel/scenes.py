"""`python -m tests.parallel.scenes SCENE FOLDER FLAGS…` starts a server under a launcher, asks it
for a completion, and prints what it saw as JSON. It is a program so that it can run in a network
namespace of its own."""

import json
import os
import secrets
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.support.processes import CORE, descendants, is_gone, serve, wait_for

PROMPT = list(range(5, 45))
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_worker_niceness": "0",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def two_nodes(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= QUIET | {"HOME": str(home), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    from ray.cluster_utils import Cluster

    cluster, options = Cluster(), {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    try:
        nodes = [cluster.add_node(num_cpus=1, **options) for _ in range(2)]
        os.environ["RAY_ADDRESS"] = cluster.address
        yield [node.all_processes["raylet"][0].process.pid for node in nodes]
    finally:
        cluster.shutdown()


def workers(root):
    found = map(psutil.Process, descendants(root))
    return [
        each
        for each in found
        if not is_gone(each.pid) and "core.engine.rank_process" in each.cmdline()
    ]


def ask(server):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "logprobs": 0, "echo": True}
    reply = httpx.post(
        f"{server.url}/v1/completions", json=body | {"ignore_eos": True}, timeout=200
    )
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]


def play(folder, flags, command=CORE, roots=(), restart=False):
    with serve(
        folder, "--skip-tokenizer-init", "--max-num-seqs=4", *flags, command=command
    ) as server:
        roots = roots or [server.process.pid]
        ranks = [workers(root) for root in roots]
        seen = {"logprobs": ask(server), "ranks": [len(each) for each in ranks]}
        sockets = [c for rank in sum(ranks, []) for c in rank.net_connections()]  # noqa: RUF017
        seen["listening"] = sorted({c.laddr.ip for c in sockets if c.status == "LISTEN"})
        family = descendants(server.process.pid) + [rank.pid for each in ranks for rank in each]
        if command is not CORE:
            os.kill(descendants(server.process.pid)[-1], signal.SIGKILL)
            seen["status"] = server.process.wait(120)
        elif restart:
            ranks[-1][-1].kill()
            seen["resumed"] = ask(server)
    wait_for(lambda: all(map(is_gone, family)), seconds=60)
    print(json.dumps(seen | {"log": server.log.read_text()}))


def main(scene, folder, *flags):
    folder, ray = Path(folder), "--distributed-executor-backend=ray"
    if scene == "mp":
        play(folder, flags)
    elif scene == "ray":
        os.environ |= QUIET
        play(folder, [*flags, ray])
    elif scene == "ray-cluster":
        with two_nodes(folder) as nodes:
            play(folder, [*flags, ray], roots=nodes, restart=True)
    else:
        where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        count = f"--nproc-per-node={scene.removeprefix('torchrun-')}"
        play(
            folder,
            flags,
            [sys.executable, "-m", "torch.distributed.run", *where, count, "-m", "core"],
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
