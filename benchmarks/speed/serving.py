"""What the server adds to a call, from another process. Run ``python -m benchmarks.speed.serving``."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from multiprocessing.connection import Connection

import numpy as np
import rich
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from benchmarks.tasks import TASKS
from gar_gym import FlowTeacher, OneStepPolicy
from gar_gym.cli.tables import table
from gar_gym.evaluation import measure_latency
from gar_gym.serving import PolicyServer
from gar_gym.teachers.probes import made_up
from gar_wrappers import RemotePolicy
from gar_wrappers.simulator import instructed_space


def policy(size: int) -> OneStepPolicy:
    """The lift teacher's one pass, given two images that it checks and ignores."""
    torch.set_num_threads(1)  # the direct call's idle threads would spin on the server's cores
    lift = TASKS["lift"].teacher()
    teacher = FlowTeacher(
        lift.model,
        encode=lambda observations: lift.encode(observations["state"]),
        velocity=lift.velocity,
        projection=lift.tap.projection,
        num_steps=lift.num_steps,
        observation_space=instructed_space(lift.observation_space.shape[0], ["image", "wrist_image"], size),
        layout=lift.layout,
    )
    return OneStepPolicy(teacher)


def serve(size: int, pipe: Connection) -> None:
    server = PolicyServer(policy(size), port=0)
    pipe.send(server.url)
    server.serve_forever()


def rate(url: str, observation: dict, clients: int, calls: int = 200) -> float:
    def client(_: int) -> None:
        with RemotePolicy(url) as remote:
            for _ in range(calls):
                remote.act(observation)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return clients * calls / (time.perf_counter() - start)


def main() -> None:
    rows, context = [], get_context("spawn")
    for size in (64, 256, 512):
        ours, theirs = context.Pipe()
        (process := context.Process(target=serve, args=(size, theirs), daemon=True)).start()
        url, local = ours.recv(), policy(size)
        observation = made_up(local.observation_space, "lift the cube", np.random.default_rng(0))
        calls = {
            "direct": local.act,
            "ours": RemotePolicy(url).act,
            "openpi": WebsocketClientPolicy(url).infer,
        }
        ms = measure_latency(calls, [observation], repeats=500)
        added = (f"{ms[name] - ms['direct']:.2f}" for name in ("ours", "openpi"))
        rows.append(
            [str(size), f"{ms['direct']:.2f}", *added, *(f"{rate(url, observation, n):.0f}" for n in (1, 8))]
        )
        process.kill()
    headers = [
        "image side",
        "direct ms",
        "added, our client",
        "added, openpi's",
        "calls/s, 1 client",
        "8 clients",
    ]
    rich.print(table("Two images a call, on loopback", headers, rows))


if __name__ == "__main__":
    main()
