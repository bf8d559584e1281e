"""``gar finetune``."""

from __future__ import annotations

import io
import time
from contextlib import closing
from typing import Any

import numpy as np

from gar_gym import sb3, storage
from gar_gym.cli import loading
from gar_gym.cli.arguments import Finetune
from gar_gym.policy import GARPolicy
from gar_gym.progress import progress_bar
from gar_wrappers.layout import whole_number

CHECKPOINT_SECONDS = 60


def finetune(arguments: Finetune) -> dict[str, Any]:
    """Train until ``arguments.steps``, from the checkpoint if there is one, and say what was written."""
    out, steps = arguments.out, whole_number("steps", arguments.steps)
    prior = GARPolicy.load(arguments.policy, loading.load_teacher(arguments.teacher, arguments))
    options = loading.load_options("--env-kwargs", arguments.env_kwargs)
    chosen = {
        name: value
        for name in ("kl_coef", "kl_target", "seed")
        if (value := getattr(arguments, name)) is not None
    }
    settings = {
        "prior": prior.readouts_digest(),
        "environment": [arguments.env, options],
        "student": arguments.student,
        **chosen,
    }
    storage.require_resumable(out, "training", settings)
    make_env, checkpoint = loading.load_env(arguments.env, options), out / "model.zip"
    count = whole_number("num_envs", arguments.num_envs)
    with closing(sb3.make_vec_env(make_env, count, chunks=prior, parallel=arguments.parallel)) as env:
        if checkpoint.exists():
            model = sb3.PriorPPO.load(checkpoint, env, prior=prior, tensorboard_log=str(out))
            model.set_random_seed(
                (arguments.seed + model.num_timesteps) % 2**31
            )  # not the same episodes again
        else:
            kind = "MultiInputPolicy" if arguments.student else "ReadoutPolicy"
            model = sb3.PriorPPO(kind, env, prior=prior, tensorboard_log=str(out), **chosen)
        storage.start_or_resume(out, "training", settings)
        curve = (
            storage.read_manifest(out, "finetuning")["curve"] if (out / "finetuning.json").exists() else []
        )
        curve, saved = [point for point in curve if point["steps"] <= model.num_timesteps], time.monotonic()
        with progress_bar("Fine-tuning", steps) as advance:
            advance(model.num_timesteps)
            while model.num_timesteps < steps:
                before = model.num_timesteps
                model.learn(
                    1, tb_log_name="tensorboard", reset_num_timesteps=False
                )  # one rollout, and its update
                curve.append(_point(model))
                advance(model.num_timesteps - before)
                if model.num_timesteps >= steps or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    storage.write_manifest(out, "finetuning", {"environment": arguments.env, "curve": curve})
                    model.save(file := io.BytesIO())
                    storage.write_bytes(checkpoint, file.getvalue())
                    saved = time.monotonic()
    written = {"model": str(checkpoint)}
    if not arguments.student:
        written["policy"] = str(folder := out / f"policy-{model.num_timesteps}")
        if not folder.exists():
            model.to_gar().save(folder)
    return {**written, **curve[-1]}


def _point(model: Any) -> dict[str, Any]:
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return {
        "steps": model.num_timesteps,
        "reward": float(np.mean(returns)) if returns else None,
        "prior_kl": model.prior_kl,
    }
