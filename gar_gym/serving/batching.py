"""Answering the requests of many clients with few passes of the teacher."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from gar_gym.distributions import ChunkDistribution
from gar_gym.policies.base import BasePolicy
from gar_gym.policies.gar import GARPolicy
from gar_gym.serving.requests import Request
from gar_gym.teachers.observations import join

MAX_COVARIANCE_ENTRIES = 16_000_000
POLL_SECONDS = 0.2  # how soon a waiting thread notices that the server is stopping


class _Job(NamedTuple):
    request: Request
    result: Future[dict[str, np.ndarray]]


class Batcher:
    """Whatever arrives while the teacher is busy shares its next pass. A lone request waits for nothing.

    One thread runs every pass: torch gives each thread a team of its own, and rival teams slow each other.
    """

    def __init__(self, policy: BasePolicy, max_batch: int) -> None:
        self._policy, self._max_batch = policy, max_batch
        self._arrivals: SimpleQueue[_Job] = SimpleQueue()
        self._waiting: list[_Job] = []
        self.stopped = threading.Event()

    def answer(self, request: Request, waiting: Callable[[], None] = lambda: None) -> dict[str, np.ndarray]:
        """Called by each client's thread, which waits for ``work`` and calls ``waiting`` now and then."""
        if request.method != "act" and not isinstance(self._policy, GARPolicy):
            raise ValueError(
                f"Only GAR has {request.method}, and this server has a {type(self._policy).__name__}."
            )
        if request.rows > self._max_batch:
            raise ValueError(
                f"This server takes at most {self._max_batch} observations at once, got {request.rows}."
            )
        self._arrivals.put(job := _Job(request, Future()))
        while not wait([job.result], POLL_SECONDS).done:
            if self.stopped.is_set():
                raise RuntimeError("The server is stopping.")
            waiting()
        return {
            key: np.asarray(part[0]) if request.single else part for key, part in job.result.result().items()
        }

    def work(self) -> bool:
        """One pass, for the oldest jobs that can share it. False if none came in a short while."""
        with suppress(Empty):
            while True:
                self._waiting.append(self._arrivals.get(not self._waiting, POLL_SECONDS))
        jobs, others, rows = list[_Job](), list[_Job](), 0
        for job in self._waiting:
            fits = (
                _kind(job.request) == _kind(self._waiting[0].request)
                and rows + job.request.rows <= self._max_batch
            )
            (jobs if fits else others).append(job)
            rows += fits * job.request.rows
        self._waiting = others
        if jobs:
            self._run(jobs)
        return bool(jobs)

    def _run(self, jobs: list[_Job]) -> None:
        try:
            results = self._together([job.request for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                return jobs[0].result.set_exception(error)
            for job in jobs:  # one client's mistake must not fail the others
                self._run([job])
        else:
            for job, result in zip(jobs, results, strict=True):
                job.result.set_result(result)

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
