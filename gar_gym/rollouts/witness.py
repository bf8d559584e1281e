"""For a job that does not keep its episodes: a few, kept as JSON, by which it knows its environment again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gar_gym.policies.base import Actor
from gar_gym.rollouts.loop import run_queues, shared_queues
from gar_gym.rollouts.replay import Recorded, Replayer, Verdict
from gar_gym.rollouts.views import View
from gar_wrappers.recorder import Episode, EpisodeOptions, MakeEnv
from gar_wrappers.traces import Trace

EPISODES = 3


def record_witness(policy: Actor, make_env: MakeEnv, seed: int) -> dict[str, Any] | None:
    recording = EpisodeOptions(official_starts=False, report_crashes=True, traces=True, contents=True)
    queues = shared_queues(range(EPISODES), 1)
    return witness_of(list(run_queues(policy, {None: make_env}, queues, recording, seed)), policy, seed)


def witness_of(episodes: Sequence[Episode], policy: Actor, seed: int) -> dict[str, Any] | None:
    """From episodes with traces and contents, which did not begin at official starts."""
    kept = [each for each in episodes if not each.crash][:EPISODES]
    if not kept:
        return None
    lines = [{**each.outcome(), "trace": each.trace and each.trace.to_json()} for each in kept]
    return {"seed": seed, "view": asdict(View.of(policy)), "contents": kept[0].contents, "episodes": lines}


def check_witness(witness: Mapping[str, Any] | None, policy: Actor, make_env: MakeEnv) -> Verdict:
    """Any edit to the environment's contents counts, since most of what the job saw cannot be replayed."""
    if witness is None:  # format 1 kept none
        return Verdict([], True, {})
    view = View.from_dict(witness["view"])
    episodes = [Episode(**{**line, "trace": Trace.from_json(line["trace"])}) for line in witness["episodes"]]
    replayer = Replayer(make_env, witness["seed"], official_starts=False)
    return replayer.check(
        witness["contents"], [Recorded("the policy", each, view, policy) for each in episodes]
    )
