"""What each command does. Each returns its result as JSON."""

from __future__ import annotations

import json
import os
import sys
from collections import deque
from contextlib import closing, suppress
from dataclasses import asdict
from functools import singledispatch
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from gar_gym.cli import loading, tables
from gar_gym.cli.arguments import (
    Analyze,
    Bench,
    Collect,
    Demo,
    Diagnose,
    Distill,
    Evaluate,
    Finetune,
    Fit,
    Info,
    Report,
    Serve,
    Verify,
)
from gar_gym.distillation import Bank, collect, distill, fit
from gar_gym.distillation.contexts import Split
from gar_gym.distillation.sources import Source
from gar_gym.evaluation import compare, suite
from gar_gym.evaluation.results import RESULTS, read_results, summarize, write_results
from gar_gym.readouts import Readouts
from gar_gym.serving.server import PolicyServer, listening_address
from gar_gym.support import storage
from gar_gym.teachers import FlowTransformer
from gar_gym.teachers.verification import require_passed, verify
from gar_wrappers.nests import map_leaves
from gar_wrappers.wire import KEY_VARIABLE


@singledispatch
def run(arguments: object) -> dict[str, Any]:
    raise TypeError(f"Not a command: {arguments!r}")


@run.register
def _demo(arguments: Demo) -> dict[str, Any]:
    from gar_gym.cli import demo, demo_diffusion  # Matplotlib is slow to import
    from gar_gym.report.page import write_report

    out = arguments.out or next(path for n in count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    with storage.new_folder(out) as scratch:
        if arguments.kind == "diffusion":
            return {"kind": "diffusion demo", "path": str(out), **demo_diffusion.demo(scratch)}
        demo.demo(scratch, arguments)
    return {**describe(out), "plot": str(out / "demo.png"), "report": str(write_report(out))}


@run.register(Diagnose)
@run.register(Analyze)
def _analyze(arguments: Diagnose | Analyze) -> dict[str, Any]:
    from gar_gym.cli.analyses import analyze

    return {"kind": "analyses", "analyses": analyze(arguments)}


@run.register
def _bench(arguments: Bench) -> dict[str, Any]:
    from gar_gym.cli.bench import bench

    return {"kind": "latency", **bench(arguments)}


@run.register
def _report(arguments: Report) -> dict[str, Any]:
    from gar_gym.report.page import write_report

    return {"kind": "report", "path": str(write_report(arguments.run))}


@run.register
def _finetune(arguments: Finetune) -> dict[str, Any]:
    from gar_gym.cli.finetune import finetune

    return {"kind": "fine-tuning", "path": str(arguments.out), **finetune(arguments)}


@run.register
def _verify(arguments: Verify) -> dict[str, Any]:
    teacher, batch = loading.load_teacher(arguments), None
    if arguments.observations:
        source = Source(teacher, loading.load_observations(arguments.observations, teacher))
        batch = source.read(np.array([source.size // 3, source.size - 1]))
    checks = verify(teacher, batch, arguments.seed)
    require_passed(checks)
    shapes = map_leaves(lambda space: space.shape and " × ".join(map(str, space.shape)), teacher.reader.space)
    return {
        "kind": type(teacher).__name__,
        "device": str(teacher.device),
        "observation": shapes,
        "layout": json.loads(json.dumps(asdict(teacher.layout))),
        **{
            check.name: {"error": check.error, "tolerance": check.tolerance, "flips": check.flips}
            for check in checks
        },
    }


@run.register
def _serve(arguments: Serve) -> dict[str, Any]:
    listening_address(arguments.host, arguments.port, os.environ.get(KEY_VARIABLE))  # before a long load
    policy = loading.load_policy(
        arguments.policy, loading.load_teacher(arguments, [arguments.policy]), arguments.compile
    )
    policy.seed(arguments.seed)
    options: dict[str, Any] = {"origins": arguments.allow_origin, "max_batch": arguments.max_batch}
    server = PolicyServer(policy, arguments.host, arguments.port, **options)
    print(f"Serving {arguments.policy} at {server.url}", file=sys.stderr, flush=True)
    with closing(server), suppress(KeyboardInterrupt):
        server.serve_forever()
    return {"kind": "stopped server", "url": server.url}


@run.register
def _distill(arguments: Distill) -> dict[str, Any]:
    out, options = arguments.out, arguments.sampling()
    bank = arguments.bank or out.resolve().with_name(f"{out.resolve().name}-bank")
    env_options = loading.load_options("--env-kwargs", arguments.env_kwargs)
    if not (arguments.observations or arguments.env):
        raise ValueError("Give --observations, --env or both.")
    if env_options and not arguments.env:
        raise ValueError("--env-kwargs goes with --env.")
    if bank.resolve().is_relative_to(out.resolve()):
        raise ValueError("--bank must lie outside --out, which holds the policy alone.")
    with storage.new_folder(out) as scratch:
        teacher = loading.load_teacher(arguments)
        if arguments.observations:
            options["observations"] = loading.load_observations(arguments.observations, teacher)
        if arguments.env:
            options |= {"env": loading.load_env(arguments.env, env_options), "num_envs": arguments.num_envs}
        readouts = distill(teacher, bank=bank, covariance=arguments.covariance, **options).readouts
        readouts.write(scratch, readouts.origin)
    return {**describe(out), "bank": str(bank)}


@run.register
def _collect(arguments: Collect) -> dict[str, Any]:
    teacher = loading.load_teacher(arguments)
    observations = loading.load_observations(arguments.observations, teacher)
    cluster = loading.load_cluster(arguments)
    collect(teacher, observations, arguments.out, cluster=cluster, **arguments.sampling())
    return describe(arguments.out)


@run.register
def _fit(arguments: Fit) -> dict[str, Any]:
    options = {
        name: getattr(arguments, name) for name in ("recipe", "covariance", "components", "samples", "seed")
    }
    with storage.new_folder(arguments.out) as scratch:
        readouts = fit(arguments.bank, device=loading.load_device(arguments.device), **options)
        readouts.write(scratch, readouts.origin)
    return describe(arguments.out)


@run.register
def _evaluate(arguments: Evaluate) -> dict[str, Any]:
    out = arguments.out
    if bool(arguments.env) == bool(arguments.suite):
        raise ValueError("Give either --env or --suite.")
    if not arguments.policy:
        raise ValueError("--policy needs at least one policy.")
    env_options = loading.load_options("--env-kwargs", arguments.env_kwargs)
    if arguments.videos:
        env_options["render_mode"] = "rgb_array"
    tasks = suite(*arguments.suite, **env_options)
    make_env = loading.load_env(arguments.env, env_options) if arguments.env else tasks[0].make_env
    policies = loading.load_policies(arguments)
    options = {name: getattr(arguments, name) for name in ("seed", "num_envs", "deterministic", "videos")}
    options["cluster"] = loading.load_cluster(arguments)
    episodes = (50 if tasks else 100) if arguments.episodes is None else arguments.episodes
    evaluations = compare(
        policies, tasks or make_env, episodes, out=out, parallel=arguments.parallel or bool(tasks), **options
    )
    ran = next(
        each.episodes[0].task for each in evaluations.values() if each.episodes
    )  # so it is known to work
    make_env = next((task.make_env for task in tasks if task.name == ran), make_env)
    results = {
        "teacher": arguments.teacher,
        "environment": arguments.env or " ".join(arguments.suite),
        **summarize(policies, evaluations, make_env, arguments.seed),
    }
    if out is None:
        return {"kind": "results", **results}
    with storage.sole_writer(out):
        write_results(out, results)
    return {"kind": "results", "path": str(out), **results}


@run.register
def _info(arguments: Info) -> dict[str, Any]:
    facts = describe(arguments.path)
    with storage.reading(arguments.path):  # a summary that cannot be shown is damaged
        tables.describe(facts)
    return facts


def describe(folder: Path) -> dict[str, Any]:
    """What ``folder`` holds. Its files are opened, so that damage shows."""
    if (folder / "policy.json").is_file():
        readouts = Readouts.load(folder)
        facts = {**readouts.architecture, **readouts.acting, "layout": readouts.teacher["layout"]}
        facts.pop("mixture", None)
        kind, facts = "policy", {**facts, **readouts.summary}
    elif (folder / "bank.json").is_file():
        bank = Bank(folder)
        facts = {
            key: bank.manifest[key] for key in ("contexts", "samples", "noise_scheme", "probe_time", "seed")
        }
        kind, facts = (
            "bank",
            {**facts, "layout": bank.teacher["layout"], "missing_shards": bank.missing_shards()},
        )
        if not facts["missing_shards"]:
            if bank.pass_plan:
                facts["passes"] = len(bank.pass_plan.times)
                deque((each for split in (Split.FITTING, Split.TUNING) for each in bank.passes(split)), 0)
            facts["shards"] = sum(1 for _ in bank.shards())
    elif (folder / "teacher.json").is_file():
        parameters = sum(parameter.numel() for parameter in FlowTransformer.load(folder).parameters())
        kind, facts = "teacher", {**storage.read_manifest(folder, "teacher"), "parameters": parameters}
    elif (folder / RESULTS).is_file() or (folder / "evaluation.json").is_file():
        facts = read_results(folder)
        kind = "unfinished evaluation" if "unfinished" in facts else "results"
    else:
        raise FileNotFoundError(f"No policy, bank, teacher or evaluation at {folder}.")
    return {"kind": kind, "path": str(folder), **facts}
