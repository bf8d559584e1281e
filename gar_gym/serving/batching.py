"""Answering the requests of many clients with few passes of the teacher."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gar_gym.acting import BasePolicy
from gar_gym.distributions import ChunkDistribution
from gar_gym.policy import GARPolicy
from gar_gym.serving.requests import Request
from gar_gym.teachers.observations import join

MAX_COVARIANCE_ENTRIES = 16_000_000


@dataclass(eq=False)
class _Job:
    request: Request
    result: dict[str, np.ndarray] | Exception | None = None


class Batcher:
    """Whatever arrives while the teacher is busy shares its next pass. A lone request waits for nothing."""

    def __init__(self, policy: BasePolicy, max_batch: int) -> None:
        self._policy, self._max_batch = policy, max_batch
        self._waiting: deque[_Job] = deque()
        self._turn, self._busy = threading.Condition(), False

    def answer(self, request: Request) -> dict[str, np.ndarray]:
        """Called by each client's thread. One of them runs the pass for all, which saves a hand-over."""
        if request.method != "act" and not isinstance(self._policy, GARPolicy):
            raise ValueError(
                f"Only GAR has {request.method}, and this server has a {type(self._policy).__name__}."
            )
        if request.rows > self._max_batch:
            raise ValueError(
                f"This server takes at most {self._max_batch} observations at once, got {request.rows}."
            )
        job = _Job(request)
        with self._turn:
            self._waiting.append(job)
        while jobs := self._claim(job):
            try:
                self._run(jobs)
            finally:
                with self._turn:
                    self._busy = False
                    self._turn.notify_all()
        if not isinstance(job.result, dict):
            raise job.result or RuntimeError("The server is stopping.")
        return {key: np.asarray(part[0]) if request.single else part for key, part in job.result.items()}

    def _claim(self, own: _Job) -> list[_Job]:
        """Wait until ``own`` is answered, or take the teacher for the oldest jobs that can share a pass."""
        with self._turn:
            self._turn.wait_for(lambda: not self._busy or own.result is not None)
            if own.result is not None or not self._waiting:
                return []
            self._busy, jobs = True, [self._waiting.popleft()]
            rows = jobs[0].request.rows
            for job in list(self._waiting):
                if (
                    _kind(job.request) == _kind(jobs[0].request)
                    and rows + job.request.rows <= self._max_batch
                ):
                    self._waiting.remove(job)
                    jobs.append(job)
                    rows += job.request.rows
            return jobs

    def _run(self, jobs: list[_Job]) -> None:
        try:
            results: list[Any] = self._together([job.request for job in jobs])
        except Exception as error:
            if len(jobs) > 1:  # one client's mistake must not fail the others
                for job in jobs:
                    self._run([job])
                return
            results = [error]
        for job, result in zip(jobs, results, strict=True):
            job.result = result

    def _together(self, requests: list[Request]) -> list[dict[str, np.ndarray]]:
        policy, first, batch = self._policy, requests[0], join([request.batch for request in requests])
        if first.method == "act":
            noise = (
                None
                if first.deterministic
                else np.concatenate([policy.draw_noise(r.rows, r.seed) for r in requests])
            )
            parts = {"actions": policy.act_from_noise(batch, noise)}
        else:
            assert isinstance(policy, GARPolicy)
            with torch.no_grad():
                parts = _read_off(policy.distribution(batch), requests)
        ends = np.cumsum([request.rows for request in requests]).tolist()
        return [
            {key: part[end - r.rows : end] for key, part in parts.items()}
            for r, end in zip(requests, ends, strict=True)
        ]


def _kind(request: Request) -> tuple[Any, ...]:
    return request.method, bool(request.deterministic), bool(request.covariance)


def _read_off(distribution: ChunkDistribution, requests: list[Request]) -> dict[str, np.ndarray]:
    shape = tuple(distribution.event_shape)
    if requests[0].method == "log_prob":
        for request in requests:
            if np.shape(request.chunk) != (expected := shape if request.single else (request.rows, *shape)):
                raise ValueError(
                    f"log_prob needs a chunk of shape {expected}, got {np.shape(request.chunk)}."
                )
        parts = {
            "log_prob": distribution.log_prob(
                np.concatenate([np.reshape(r.chunk, (-1, *shape)) for r in requests])
            )
        }
    else:
        parts = {name: getattr(distribution, name) for name in ("mean", "variance", "mode")}
        parts["entropy"] = distribution.entropy()
        if requests[0].covariance:
            if distribution.batch_shape.numel() * np.prod(shape) ** 2 > MAX_COVARIANCE_ENTRIES:
                raise ValueError(
                    f"A reply holds at most {MAX_COVARIANCE_ENTRIES:,} covariances. Send fewer rows."
                )
            parts["covariance"] = distribution.motion_covariance()
    return {key: part.numpy(force=True) for key, part in parts.items()}
