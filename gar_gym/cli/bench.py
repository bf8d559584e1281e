"""``gar bench``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from gar_gym.cli import loading
from gar_gym.cli.arguments import Bench
from gar_gym.distillation import RECIPES, distill
from gar_gym.distillation.optimization import Schedule
from gar_gym.distillation.recipes import DEFAULT_COMPONENTS
from gar_gym.distillation.sources import Source
from gar_gym.evaluation.speed import speed_ups, stages
from gar_gym.policies.gar import GARPolicy
from gar_gym.support.progress import progress_bar
from gar_gym.teachers import Teacher
from gar_gym.teachers.observations import Batch, batch_size, join
from gar_gym.teachers.probes import INSTRUCTIONS, made_up
from gar_wrappers.layout import whole_number
from gar_wrappers.nests import map_leaves

CONTEXTS = 32
type Call = Callable[[Batch], Any]


def bench(arguments: Bench) -> dict[str, Any]:
    teacher = loading.load_teacher(arguments, [arguments.policy] if arguments.policy else [])
    return time_teacher(teacher, arguments)


def time_teacher(teacher: Teacher, arguments: Bench) -> dict[str, Any]:
    for module in teacher.freezer.roots:  # the shipped sampler runs as it is
        module.eval()
    contexts, repeats = _contexts(arguments, teacher), whole_number("repeats", arguments.repeats)
    if arguments.policy:
        if arguments.components is not None:
            raise ValueError("--components is for unfitted readouts; a --policy has its own.")
        policy = GARPolicy.from_pretrained(arguments.policy, teacher)
    else:  # latency depends on the readouts' shapes, not on how well they were fitted
        brief = replace(RECIPES["default"], samples=2, schedule=Schedule(evaluate_every=1, max_updates=1))
        count = DEFAULT_COMPONENTS if arguments.components is None else arguments.components
        policy = distill(teacher, join(contexts[:4]), recipe=brief, components=count, progress=False)
    names: Sequence[str] | None = arguments.interfaces
    if names is None:
        names = tuple(name for name, (_, package) in _INTERFACES.items() if find_spec(package))
    timings = []
    with progress_bar("Timing", len(arguments.batches)) as advance:
        for size in arguments.batches:
            rows = np.arange(whole_number("batches", size))
            batches = [
                join([contexts[(n + row) % CONTEXTS] for row in rows]) for n in range(0, CONTEXTS, size)
            ]
            with ExitStack() as stack:
                own = policy.compile() if arguments.compile else policy
                others = {name: _INTERFACES[name][0](own, batches[0], stack) for name in names}
                calls = speed_ups(policy, batches, others, arguments.compile, repeats, arguments.seconds)
            timings.append(
                {
                    "batch": size,
                    "calls": calls,
                    "stages": stages(policy, batches, repeats, arguments.seconds / 8),
                }
            )
            advance(1)
    gpu = teacher.device.type == "cuda"
    device = (
        torch.cuda.get_device_name(teacher.device)
        if gpu
        else f"{teacher.device}, {torch.get_num_threads()} threads"
    )
    return {
        "device": device,
        "steps": teacher.sampler.passes,
        "compiled": arguments.compile,
        "timings": timings,
    }


def _contexts(arguments: Bench, teacher: Teacher) -> list[Batch]:
    rng = np.random.default_rng(arguments.seed)
    if not arguments.observations:
        return [
            teacher.reader.read_one(made_up(teacher.reader.space, INSTRUCTIONS[1], rng))
            for _ in range(CONTEXTS)
        ]
    source = Source(teacher, loading.load_observations(arguments.observations, teacher))
    return [source.read(row) for row in rng.integers(source.size, size=(CONTEXTS, 1))]


def _log_prob(policy: GARPolicy, first: Batch, _: ExitStack) -> Call:
    chunks = policy.act(first)

    def call(_: Batch) -> Any:  # constants may follow the state, so a chunk suits its own observation alone
        return policy.log_prob(first, chunks).cpu()

    return call


def _distribution(policy: GARPolicy, *_: Any) -> Call:
    return lambda batch: policy.distribution(batch).gaussian.loc.cpu()


def _stepwise(policy: GARPolicy, first: Batch, _: ExitStack) -> Call:
    """A whole chunk's worth of calls."""
    actor, frames = policy.stepwise(), _newest(policy, first)
    return lambda _: [actor.act(frames, episode_start=False) for _ in range(policy.layout.execute)]


def _server(policy: GARPolicy, first: Batch, stack: ExitStack) -> Call:
    from gar_gym.serving import PolicyServer
    from gar_wrappers import RemotePolicy

    server = stack.enter_context(closing(PolicyServer(policy, port=0, max_batch=batch_size(first))))
    client, thread = stack.enter_context(RemotePolicy(server.url)), stack.enter_context(ThreadPoolExecutor(1))

    def call(batch: Batch) -> Any:  # the pass stays in this thread, as every other call's does
        reply = thread.submit(client.act, batch)
        while not (server.serve_once() or reply.done()):
            pass
        return reply.result()

    return call


def _ppo(policy: GARPolicy, first: Batch, stack: ExitStack) -> Call:
    """One decision of each environment, through to the rollout buffer."""
    from gar_gym.sb3 import PriorPPO, make_vec_env
    from gar_gym.sb3.collection import Collector

    frame = map_leaves(lambda part: part[0], _newest(policy, first))
    make_env = partial(StillLife, policy.observation_space, frame, policy.layout.dim)
    env = stack.enter_context(closing(make_vec_env(make_env, batch_size(first), chunks=policy)))
    model = PriorPPO("ReadoutPolicy", env, policy, n_steps=2, batch_size=2)
    collector = Collector(env, model.policy, model.gamma, env.reset())
    return lambda _: collector.fill(model.rollout_buffer, lambda *_, **__: False)


def _newest(policy: GARPolicy, batch: Batch) -> Batch:
    return map_leaves(
        lambda part: part[:, -1] if policy.history and not isinstance(part, list) else part, batch
    )


class StillLife(gym.Env):
    """It shows one observation for ever, and costs next to nothing to step."""

    def __init__(self, space: gym.Space, observation: Any, dim: int) -> None:
        self.observation_space, self.action_space = space, gym.spaces.Box(-1, 1, (dim,))
        self._observation = observation

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._observation, float(action[0]), False, False, {}


# Each one's builder, and the package that it needs.
_INTERFACES: dict[str, tuple[Callable[..., Call], str]] = {
    "log_prob": (_log_prob, "torch"),
    "distribution": (_distribution, "torch"),
    "stepwise": (_stepwise, "torch"),
    "server": (_server, "websockets"),
    "ppo": (_ppo, "stable_baselines3"),
}
