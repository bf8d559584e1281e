"""PPO over chunks, held near a GAR policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, ProgressBarCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from gar_gym.policies.base import BasePolicy
from gar_gym.policies.gar import GARPolicy
from gar_gym.sb3.collection import Collector, DecisionBuffer
from gar_gym.sb3.critic_replay import CriticReplay
from gar_gym.sb3.environments import Interface, match, takes_chunks
from gar_gym.sb3.kl_weight import adapted, require_weight
from gar_gym.sb3.policies import Inputs
from gar_gym.sb3.readout_policy import ReadoutPolicy
from gar_gym.sb3.student_policy import Student, StudentPolicy
from gar_gym.sb3.widening import Widening
from gar_gym.teachers.fingerprint import contents
from gar_wrappers.flat import FlatObservations, restored
from gar_wrappers.layout import whole_number
from gar_wrappers.stepping import Seeded

DECISIONS_PER_UPDATE = 2048
_WARM_START_ROLLOUTS = 3


class PriorPPO(PPO):
    """PPO whose loss adds ``kl_coef × KL(student ‖ prior)`` at each decision.

    ``learn`` counts simulator steps, and ``gamma`` discounts each of them. ``n_steps``, ``batch_size`` and
    ``gae_lambda`` are in decisions. Other arguments are PPO's, with the policy's ``PPO_DEFAULTS``.

    Args:
        policy: ``"ReadoutPolicy"`` fine-tunes the prior's readouts. ``"MlpPolicy"``, ``"CnnPolicy"`` and
            ``"MultiInputPolicy"`` train a student with no teacher inside.
        env: An environment or a ``VecEnv``, which takes single actions or is wrapped by the prior.
        prior: It is left as it is, and is not saved.
        kl_coef: A number, or a function of the progress remaining, from 1 to 0. By default 1e-4 for
            readouts (less for a mixture, whose KL is larger), and 0.02 for a student.
        kl_target: Adapt the weight after each update, to hold the KL near so many nats a decision.
        warm_start: A student first imitates the prior, over one rollout of the prior's and two of its own.
        max_widening: Readouts explore with up to so many times their noise, as far as the returns survive it.
            The tuned policy's own noise is never widened.
        n_steps: Decisions of each environment in a rollout; by default 2,048 in all.

    Attributes:
        prior_kl: The mean KL in the last update, in nats a decision. It is logged as ``train/prior_kl``.
        widening: Its ``factor`` is logged as ``train/widening``.
    """

    policy_aliases: ClassVar[dict[str, Any]] = {
        "ReadoutPolicy": ReadoutPolicy,
        **dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), StudentPolicy),
    }
    policy: Any
    policy_class: Any
    rollout_buffer: DecisionBuffer

    def __init__(
        self,
        policy: Any,
        env: Any,
        prior: GARPolicy | None = None,
        kl_coef: float | Callable[[float], float] | None = None,
        *,
        kl_target: float | None = None,
        warm_start: bool = True,
        max_widening: float = 16,
        n_steps: int | None = None,
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        kind: Any = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
        kl_coef = kind.default_kl_coef(prior) if kl_coef is None else kl_coef
        if _init_setup_model:
            if not isinstance(prior, GARPolicy):
                raise TypeError(f"prior must be a GARPolicy, as distill returns; got {type(prior).__name__}.")
            if options.get("use_sde"):
                raise ValueError("use_sde does not apply: exploration is the chunk distribution's own.")
            if n_steps is not None:
                whole_number("n_steps", n_steps, 2)
            if not max_widening >= 1:
                raise ValueError(f"max_widening must be at least 1, got {max_widening}.")
            require_weight(kl_coef, kl_target)
            env = self._wrap_env(gym.make(env) if isinstance(env, str) else env)
            n_steps = max(DECISIONS_PER_UPDATE // env.num_envs, 8) if n_steps is None else n_steps
            batch_size = batch_size or max(n_steps * env.num_envs // 4, 2)
        self.prior, self.kl_coef, self.kl_target, self.warm_start = prior, kl_coef, kl_target, warm_start
        self._collector: Collector | None = None
        self._replay: CriticReplay | None = None
        self._actor: BasePolicy | None = None
        self._teacher_contents: tuple[str, str] | None = None
        self.widening = Widening(max_widening if issubclass(kind, ReadoutPolicy) else 1)
        self._calibrated, self.prior_kl = False, 0.0
        options = kind.PPO_DEFAULTS | options | {"n_steps": n_steps or 2, "batch_size": batch_size or 2}
        # Given the environment, PPO would refuse unbounded actions, which only its own policies mind.
        super().__init__(policy, None, device=device, _init_setup_model=False, **options)  # type: ignore[arg-type]
        if env is not None:
            self.observation_space, self.action_space, self.n_envs = (
                env.observation_space,
                env.action_space,
                env.num_envs,
            )
            self.env, self._vec_normalize_env = env, unwrap_vec_normalize(env)
        if _init_setup_model:
            assert prior is not None
            readouts = prior.readouts
            self.interface: Interface = match(env, prior)
            self._prior_digest = prior.readouts_digest()
            constant = readouts.coordinates.constant.numpy(force=True)
            self._prior_sizes = readouts.architecture["features"], readouts.network.input_size, constant
            self._setup_model()

    @classmethod
    def load(  # type: ignore[override]
        cls, path: Any, env: Any = None, device: Any = "auto", prior: GARPolicy | None = None, **options: Any
    ) -> PriorPPO:
        """``prior`` is the one that it was trained with. A student needs none to act."""
        if env is not None:  # whether it takes chunks or single actions is free to change
            env = cls._wrap_env(env)
            own = {"observation_space": env.observation_space, "action_space": env.action_space}
            options["custom_objects"] = own | (options.get("custom_objects") or {})
        return super().load(path, env, device, prior=prior, **options)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._require_own_prior()
        super().save(*args, **kwargs)

    def to_gar(self) -> GARPolicy:
        """The fine-tuned readouts as they are now, on the prior's teacher."""
        if not isinstance(self.policy, ReadoutPolicy):
            raise TypeError("Only a ReadoutPolicy is a GAR. For a student, use to_policy().")
        self._require_own_prior()
        tuned = self.policy.to_gar(self.seed)
        tuned.readouts.summary = {"recipe": "fine-tuned by PPO", "simulator_steps": self.num_timesteps}
        return tuned

    def to_policy(self) -> BasePolicy:
        """The actor as a chunk policy, for ``gar_gym.evaluate`` or a server. It follows further training."""
        if self._actor is None:
            policy = self.policy
            self._actor = (
                policy.to_gar(self.seed, copy=False)
                if isinstance(policy, ReadoutPolicy)
                else Student(policy, self.seed)
            )
        return self._actor

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """One clipped action for each of the plain environment's observations.

        Pass back the ``state``, which holds the queued actions and the history; without it, each call plans
        afresh. With it, ``episode_start`` must say where an observation is its episode's first.
        """
        actor = self.to_policy().stepwise()
        if state is not None:
            actor.state = state
        starts = True if state is None and episode_start is None else episode_start
        action = actor.act(restored(observation, self.interface.space), starts, deterministic)
        return action.clip(self.interface.low, self.interface.high), actor.state

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        tunes_readouts = isinstance(self.policy, ReadoutPolicy)
        if self._collector is None:
            self._collector = Collector(env, self.policy, self.gamma, self._last_obs)
            self._replay = CriticReplay(self.policy, rollout_buffer) if tunes_readouts else None
            self.widening.start(env.num_envs)
        if tunes_readouts:
            self.widening.adopt(self.policy.widening)  # after set_parameters
        normalizer = self.get_vec_normalize_env()

        def on_step(steps: int, **usual: Any) -> bool:
            self.num_timesteps += steps
            self._last_obs, self._last_episode_starts = usual["new_obs"], usual["dones"]
            self._update_info_buffer(usual["infos"], usual["dones"])
            if tunes_readouts:
                rewards = normalizer.get_original_reward() if normalizer else usual["rewards"]
                self.widening.record(rewards, usual["dones"])
                self.policy.widen(self.widening.factor)
            callback.update_locals(usual)
            for bar in bars:  # it counts calls, and a call may be a whole chunk
                bar.pbar.update(steps - env.num_envs)
            return callback.on_step()

        bars = [each for each in _members(callback) if isinstance(each, ProgressBarCallback)]
        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        if not self._calibrated and isinstance(self.policy, StudentPolicy) and not self._warm_up(on_step):
            return False
        if not self._collector.fill(rollout_buffer, on_step):
            return False
        if not self._calibrated:  # only the critic reads these statistics, and it still gives zero
            self._calibrate()
            self._calibrated = True
        callback.update_locals({"rollout_buffer": rollout_buffer})
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """PPO's own epochs. It weighs the policy's third output by ``ent_coef``, which carries the KL too."""
        policy, ent_coef, remaining = self.policy, self.ent_coef, max(self._current_progress_remaining, 0)
        policy.kl_coef = self.kl_coef(remaining) if callable(self.kl_coef) else self.kl_coef
        policy.ent_coef, self.ent_coef, self._current_progress_remaining = ent_coef, 1.0, remaining
        policy.measures.clear()
        if self._replay is not None:
            self._replay.refit()
            self.logger.record("train/widening", self.widening.factor)
        try:
            super().train()
        finally:
            self.ent_coef = ent_coef
        kl, entropy = torch.stack(policy.measures).mean(0).tolist()
        self.prior_kl = kl
        self.logger.record("train/prior_kl", kl)
        self.logger.record("train/kl_coef", policy.kl_coef)
        self.logger.record("train/entropy_loss", -entropy)
        if self.kl_target is not None:
            self.kl_coef = adapted(policy.kl_coef, kl, self.kl_target)

    def _warm_up(self, on_step: Callable[..., bool]) -> bool:
        """A rollout of the prior sets the student's units. It then imitates, at its own states too."""
        assert self._collector is not None
        seen: Inputs = {}
        for number in range(_WARM_START_ROLLOUTS if self.warm_start else 1):
            if not self._collector.fill(self.rollout_buffer, on_step, by_prior=number == 0):
                return False  # the next call starts over
            if number == 0:
                self._calibrate()
            if self.warm_start:
                for key, part in self.rollout_buffer.observations.items():
                    rows = torch.from_numpy(part).flatten(0, 1)
                    seen[key] = torch.cat([seen.get(key, rows[:0]), rows])
                self.policy.imitate(seen)
        self._calibrated = True
        return True

    @torch.no_grad()
    def _calibrate(self) -> None:
        self.policy.calibrate(self.rollout_buffer.inputs())

    def _setup_model(self) -> None:
        is_student, prior = issubclass(self.policy_class, StudentPolicy), self.prior
        if prior is None and not is_student:
            raise ValueError("A ReadoutPolicy runs on its prior: PriorPPO.load(path, prior=policy).")
        if prior is not None:
            self._require_own_prior()
            self.device = prior.teacher.device  # where its distributions are
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        own = {"sizes": self._prior_sizes} if is_student else {}
        policy = self.policy_class(self.interface, prior, self.lr_schedule(1), **own, **self.policy_kwargs)
        # PPO sizes its buffer by the model's spaces, and builds the policy itself.
        usual = self.observation_space, self.action_space, self.policy_class
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        self.policy_class, self.rollout_buffer_class = lambda *_, **__: policy, DecisionBuffer
        try:
            super()._setup_model()
        finally:
            self.observation_space, self.action_space, self.policy_class = usual

    def _require_own_prior(self, unless_untouched: bool = False) -> None:
        """``learn`` may be called for every rollout, so it runs the teacher only if that has been touched."""
        if (prior := self.prior) is None:
            return
        if prior.readouts_digest() != self._prior_digest:
            raise ValueError("This model was trained with another prior: their readouts differ.")
        now = contents(prior.eager_teacher)
        if not (unless_untouched and now == self._teacher_contents):
            prior.require_own_teacher()
        self._teacher_contents = now

    def _maybe_recommend_cpu(self, mlp_class_name: str = "") -> None:
        """The model goes where the teacher is."""

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.prior is None or self.env is None:
            raise ValueError(
                "Learning needs an environment and the prior: PriorPPO.load(path, env, prior=policy)."
            )
        self._require_own_prior(unless_untouched=True)
        if match(self.env, self.prior).whole_space != self.interface.whole_space:
            raise ValueError(f"This model was made for observations in {self.interface.whole_space}.")
        for each in _members(callback):
            if isinstance(each, EvalCallback) and takes_chunks(each.eval_env.action_space, self.prior.layout):
                raise ValueError(
                    "predict gives single actions: make EvalCallback's environment without chunks=."
                )
        if reset_num_timesteps or self._last_obs is None or self._collector is None:
            self._collector = self._last_obs = None  # queued actions belong to their own episodes
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._collector = None

    def _excluded_save_params(self) -> list[str]:
        own = ["prior", "_collector", "_replay", "_actor", "_teacher_contents", "_custom_logger"]
        return [*super()._excluded_save_params(), *own]

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Unlike PPO's, it leaves images channels last, as the teacher takes them."""
        if isinstance(env, VecEnv):
            return env
        if isinstance(env, gym.vector.VectorEnv) or not hasattr(env, "step"):
            raise TypeError(
                f"env must be a Gymnasium Env or a VecEnv (see make_vec_env), got {type(env).__name__}."
            )
        return DummyVecEnv([lambda: FlatObservations(Monitor(Seeded(env)))])


def _members(callback: Any) -> list[Any]:
    group = callback if isinstance(callback, list) else getattr(callback, "callbacks", None)
    return [callback] if group is None else [each for part in group for each in _members(part)]
