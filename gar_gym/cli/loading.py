"""Finding the teachers, observations, environments and policies that a command line names."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from gar_gym.cli.arguments import Evaluate, OnRay, TeacherOptions
from gar_gym.datasets.discovery import read_demonstrations, read_observations
from gar_gym.evaluation import CONTROLS, control
from gar_gym.policies import GARPolicy, OneStepPolicy, TeacherPolicy
from gar_gym.policies.base import Actor, Policy
from gar_gym.readouts import Readouts
from gar_gym.support import hub
from gar_gym.support.cluster import Cluster
from gar_gym.support.functions import load_function, names_function
from gar_gym.teachers import Teacher
from gar_gym.teachers.origins import open_teacher, teacher_of
from gar_wrappers.client import RemotePolicy
from gar_wrappers.recorder import MakeEnv

_NATIVE = {"teacher": TeacherPolicy, "one-step": OneStepPolicy}


def load_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The device {name!r} is not available: {error}") from error


def load_teacher(arguments: TeacherOptions, policies: Sequence[str | Path] = ()) -> Teacher:
    """The one in ``--teacher``, or else the one that the first of these policies names."""
    options = load_options("--teacher-kwargs", arguments.teacher_kwargs)
    device = load_device(arguments.device) if arguments.device else None
    if name := vars(arguments)["teacher"]:
        return open_teacher(name, options, device, arguments.trust_remote_code)
    for policy in (str(each) for each in policies if each not in _NATIVE):
        folder = hub.fetch("policy", _split(policy)[0])
        return teacher_of(folder, Readouts.load(folder).origin, device, arguments.trust_remote_code, options)
    raise ValueError("Give --teacher. Only served policies, and saved ones that name theirs, can do without.")


def load_observations(names: Sequence[str], teacher: Teacher) -> Any:
    space = teacher.observation_space
    if len(names) != 1:
        return read_demonstrations(*names, space=space)
    path = Path(names[0])
    if names_function(names[0]) and not path.exists():
        return load_function(names[0])()
    return read_observations(path, space)


def load_options(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise ValueError(f'{flag} must be a JSON object, such as {{"name": "value"}}: {error}') from error


def load_env(name: str, options: dict[str, Any]) -> MakeEnv:
    return partial(load_function(name), **options) if names_function(name) else partial(_make, name, options)


def _make(name: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(name, **options)
    except gym.error.Error as error:
        raise ValueError(f"{error} Name another package's environment as package:Env-v0.") from error


def load_policies(arguments: Evaluate) -> dict[str, Actor]:
    served = {
        name: RemotePolicy(name, timeout=arguments.timeout)
        for name in arguments.policy
        if name.startswith(("ws://", "wss://"))
    }
    if len(served) == len(set(arguments.policy)):
        if unused := _given_options(arguments):
            raise ValueError(f"Every policy is served, so these would do nothing here: {', '.join(unused)}.")
        return dict(served)
    teacher = load_teacher(arguments, [name for name in arguments.policy if name not in served])
    return {
        name: served.get(name) or load_policy(name, teacher, arguments.compile) for name in arguments.policy
    }


def load_policy(name: str, teacher: Teacher, compiled: bool = False) -> Policy:
    if name in _NATIVE:
        policy: Policy = _NATIVE[name](teacher)
    else:
        folder, variant = _split(name)
        gar = GARPolicy.from_pretrained(folder, teacher)
        policy = control(variant, gar) if variant else gar
    return policy.compile() if compiled else policy


def load_cluster(arguments: OnRay) -> Cluster | None:
    if arguments.workers is not None and not arguments.ray:
        raise ValueError("--workers goes with --ray.")
    return Cluster(arguments.ray, arguments.workers) if arguments.ray else None


def _given_options(arguments: Evaluate) -> list[str]:
    given = {
        "--teacher-kwargs": load_options("--teacher-kwargs", arguments.teacher_kwargs),
        "--device": arguments.device,
        "--compile": arguments.compile,
    }
    return [flag for flag, value in given.items() if value]


def _split(name: str) -> tuple[str, str | None]:
    """A policy's folder or Hub name, and its control."""
    folder, _, variant = name.rpartition(":")
    return (
        (folder, variant)
        if folder and not Path(name).exists() and (Path(folder).is_dir() or variant in CONTROLS)
        else (name, None)
    )
