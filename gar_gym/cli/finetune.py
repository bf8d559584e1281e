"""``gar finetune``."""

from __future__ import annotations

import io
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from gar_gym import sb3
from gar_gym.cli import loading
from gar_gym.cli.arguments import Finetune
from gar_gym.policies.gar import GARPolicy
from gar_gym.rollouts.witness import check_witness, record_witness
from gar_gym.support import storage
from gar_gym.support.jobs import Job
from gar_gym.support.progress import progress_bar
from gar_wrappers.identity import differences
from gar_wrappers.layout import whole_number

CHECKPOINT_SECONDS = 60


def finetune(arguments: Finetune) -> dict[str, Any]:
    """Train until ``arguments.steps``, from the checkpoint if there is one, and say what was written."""
    from stable_baselines3.common.logger import configure  # after gar_gym.sb3 has named a missing extra

    out, steps = arguments.out, whole_number("steps", arguments.steps)
    prior = GARPolicy.from_pretrained(arguments.policy, loading.load_teacher(arguments, [arguments.policy]))
    prior = prior.compile() if arguments.compile else prior
    options = loading.load_options("--env-kwargs", arguments.env_kwargs)
    chosen = {name: getattr(arguments, name) for name in ("kl_coef", "kl_target", "seed")}
    count, identity = whole_number("num_envs", arguments.num_envs), prior.identity()
    settings = {"student": arguments.student, "num_envs": count, **chosen}
    job = Job(
        out,
        "training",
        {"prior": identity["readouts"], "teacher": identity["teacher"], **settings},
        _migrated,
    )
    make_env, checkpoint = loading.load_env(arguments.env, options), out / "model.zip"
    with ExitStack() as stack:
        stack.enter_context(storage.sole_writer(out))
        earlier = job.resume() or {}
        changes = differences(
            earlier, {"environment": [arguments.env, options]}
        )  # all that format 1 knew of it
        if changes := changes or check_witness(earlier.get("witness"), prior, make_env).changes:
            job.refuse(changes)
        env = stack.enter_context(
            closing(sb3.make_vec_env(make_env, count, chunks=prior, parallel=arguments.parallel))
        )
        if checkpoint.exists():
            model = sb3.PriorPPO.load(checkpoint, env, prior=prior)
            model.set_random_seed((arguments.seed + model.num_timesteps) % 2**31)  # not the same episodes
        else:
            kind = "MultiInputPolicy" if arguments.student else "ReadoutPolicy"
            model = sb3.PriorPPO(kind, env, prior=prior, **chosen)
        if "witness" not in earlier:
            job.write(witness=record_witness(prior, make_env, arguments.seed))
        model.set_logger(stack.enter_context(closing(configure(str(out / "tensorboard"), ["tensorboard"]))))
        last = _train(model, steps, checkpoint, arguments.env)
        written = {"model": str(checkpoint)}
        if not arguments.student:
            written["policy"] = str(folder := out / f"policy-{model.num_timesteps}")
            if not folder.exists():
                model.to_gar().save(folder)
    return {**written, **last}


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left out the options that were not given."""
    return {"kl_coef": None, "kl_target": None, **manifest}


def _train(model: Any, steps: int, checkpoint: Path, environment: str) -> dict[str, Any]:
    """Returns the last point of the learning curve."""
    out, saved = checkpoint.parent, time.monotonic()
    curve = storage.read_manifest(out, "finetuning")["curve"] if checkpoint.exists() else []
    curve = [point for point in curve if point["steps"] <= model.num_timesteps]
    with progress_bar("Fine-tuning", steps) as advance:
        advance(model.num_timesteps)
        while (before := model.num_timesteps) < steps:
            model.learn(1, reset_num_timesteps=False)  # one rollout, and its update
            model.logger.dump(model.num_timesteps)
            curve.append(_point(model))
            advance(model.num_timesteps - before)
            if model.num_timesteps >= steps or time.monotonic() - saved > CHECKPOINT_SECONDS:
                storage.write_manifest(out, "finetuning", {"environment": environment, "curve": curve})
                model.save(file := io.BytesIO())
                storage.write_bytes(checkpoint, file.getvalue())
                saved = time.monotonic()
    return curve[-1]


def _point(model: Any) -> dict[str, Any]:
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return {
        "steps": model.num_timesteps,
        "reward": float(np.mean(returns)) if returns else None,
        "prior_kl": model.prior_kl,
    }
