"""Each command's arguments."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]


@dataclass(kw_only=True)
class Output:
    json: Flag = False
    """Print the result as JSON instead of tables."""
    traceback: Flag = False
    """Show where an error arose."""


@dataclass(kw_only=True)
class Run(Output):
    seed: int = 0
    """The same seed gives the same result."""


@dataclass(kw_only=True)
class TeacherOptions(Run):
    teacher_kwargs: str = "{}"
    """The teacher's options, as JSON, such as {"execute": 5}: those of load_teacher, or of your function."""
    trust_remote_code: Flag = False
    """Let a checkpoint or a policy run code that it names, as Xiaomi's checkpoints must."""
    device: str | None = None
    """Move the teacher there, such as cuda. By default a VLA goes to the GPU, if there is one."""


@dataclass(kw_only=True)
class WithTeacher(TeacherOptions):
    teacher: str
    """A checkpoint's folder or Hub name; or module:function or file.py:function, returning a Teacher."""


@dataclass(kw_only=True)
class WithPolicy(TeacherOptions):
    teacher: str | None = None
    """As for collect. By default the one that the policy names."""
    compile: Flag = False
    """Use torch.compile, and on a GPU CUDA graphs. The first calls then take a while."""


@dataclass(kw_only=True)
class OnRay:
    ray: str | None = None
    """Spread the work over Ray: local, or a cluster's address, such as auto."""
    workers: int | None = None
    """How many Ray workers; by default one for each GPU, or else for each CPU."""


@dataclass(kw_only=True)
class Bench(WithPolicy):
    """Time each interface against the teacher, as shipped and with the same optimisations."""

    policy: str | None = None
    """A policy's folder. By default unfitted readouts, which take just as long."""
    components: int | None = None
    """Of those unfitted readouts: by default 64, or 1 for a single Gaussian."""
    observations: tuple[str, ...] = ()
    """As for collect. By default they are made up."""
    batches: tuple[int, ...] = (1, 64)
    """Observations in one call."""
    interfaces: tuple[Literal["log_prob", "distribution", "stepwise", "server", "ppo"], ...] | None = None
    """What to time beside act; by default all that is installed."""
    repeats: int = 192
    """Timed calls of each."""
    seconds: float = 60
    """Stop repeating after so long at one batch size."""


@dataclass(kw_only=True)
class Verify(WithTeacher):
    """Check that a teacher gives the actions of its model's own inference, batched or not."""

    observations: tuple[str, ...] = ()
    """As for collect. By default two observations are made up."""


@dataclass(kw_only=True)
class Serve(WithPolicy):
    """Serve a policy over openpi's websocket protocol, until interrupted."""

    policy: str
    """A policy's folder or Hub name, FOLDER:CONTROL, teacher or one-step."""
    host: str = "127.0.0.1"
    """Any address but loopback needs a key, in the variable GAR_API_KEY."""
    port: int = 8000
    """0 picks a free one."""
    allow_origin: tuple[str, ...] = ()
    """Web pages that may connect, such as http://localhost:3000."""
    max_batch: int = 64
    """The most observations in one pass, and so in one request."""


@dataclass(kw_only=True)
class Demo(Run):
    """Train a teacher in the planar world, distil it, and compare the policies, in a report."""

    kind: tyro.conf.Positional[Literal["distillation", "diffusion"]] = "distillation"
    """diffusion runs a hand-designed Gaussian policy instead, whose paths split around the obstacle."""
    out: Path | None = None
    """A new folder for the results. By default the first free one of runs/demo-1, runs/demo-2, ..."""
    episodes: int = 400
    """Episodes for each policy."""
    updates: int = 2000
    """Training updates of the teacher."""
    contexts: int = 4000
    """Fitting contexts."""


@dataclass(kw_only=True)
class Sampling(WithTeacher):
    recipe: str = "default"
    """default or paper."""
    components: int | None = None
    """The mixture's fixed noises, or 1 for a single Gaussian. By default 64, if the contexts suffice."""
    passes: int | None = None
    """2 runs the teacher's network twice at each decision, for half the error."""
    selection: str | None = None
    """The paper's contexts: libero, robocasa or robocasa-24k. By default, from all episodes."""
    contexts: int | None = None
    """The most fitting contexts; by default the recipe's."""
    samples: int | None = None
    """Teacher chunks at each context; by default the recipe's."""
    probe_time: float | None = None
    """How far from the noise the one pass is made, from 0 to 1; by default the recipe chooses."""
    batch_size: int | None = None
    """The most chunks in one pass of the teacher. It is halved when memory runs out."""

    def sampling(self) -> dict[str, Any]:
        """The options that ``collect`` and ``distill`` share."""
        return {name: getattr(self, name) for name in (*Sampling.__annotations__, "seed")}


@dataclass(kw_only=True)
class Distill(Sampling):
    """Make a one-pass policy from a teacher, with observations, an environment or both. It resumes."""

    out: Path
    """A new folder for the policy."""
    observations: tuple[str, ...] = ()
    """As for collect."""
    env: str | None = None
    """A Gymnasium id, or module:function or file.py:function, in which to run the student."""
    env_kwargs: str = "{}"
    """The environment's arguments, as JSON."""
    bank: Path | None = None
    """Where the teacher's samples are kept; by default OUT-bank. Delete it once you are done."""
    covariance: str | None = None
    """A single Gaussian that is markov, diagonal or full."""
    num_envs: int = 4
    """Environments that run side by side."""


@dataclass(kw_only=True)
class Collect(Sampling, OnRay):
    """Sample a teacher at some observations, into a bank. Run it again to resume."""

    observations: tuple[str, ...]
    """HDF5 files, LeRobot datasets or folders of them; or one .npy, .npz, .zarr or module:function."""
    out: Path
    """The bank's folder."""


@dataclass(kw_only=True)
class Fit(Run):
    """Fit readouts to a bank, and save them as a policy."""

    bank: Path
    """A folder that `gar collect` wrote."""
    out: Path
    """A new folder for the policy."""
    recipe: str = "default"
    """default or paper."""
    covariance: str | None = None
    """A single Gaussian that is markov, diagonal or full."""
    components: int | None = None
    """As for collect."""
    samples: int | None = None
    """For the paper's recipe, how many of each context's samples to use, if not 384."""
    device: str = "cpu"
    """Where to fit, such as cuda."""


@dataclass(kw_only=True)
class Evaluate(WithPolicy, OnRay):
    """Run policies on the same starts, for success and latency. With --out, it resumes or extends."""

    env: str | None = None
    """A Gymnasium id, or module:function or file.py:function."""
    suite: tuple[str, ...] = ()
    """In place of --env: libero_10, libero_10/3, robocasa, robocasa/atomic_seen, robocasa/OpenDrawer, ..."""
    env_kwargs: str = "{}"
    """The environments' arguments, as JSON."""
    policy: tuple[str, ...] = ("teacher",)
    """Each is teacher, one-step, a policy's folder, FOLDER:CONTROL (such as mean-only) or ws://HOST:PORT."""
    episodes: int | None = None
    """Episodes for each policy: by default 100, or 50 of each task of a suite."""
    num_envs: int = 8
    """Environments that share each call of a policy."""
    parallel: Flag = False
    """Give each environment its own process, as a suite's always have."""
    deterministic: Flag = False
    """Execute the mode instead of a sample."""
    out: Path | None = None
    """A folder for results.json and a record of every episode."""
    videos: Flag = False
    """Film every episode, into that folder."""
    timeout: float = 60
    """Seconds to wait for a served policy that shows no sign of working."""


@dataclass(kw_only=True)
class Analysis(WithTeacher):
    out: Path | None = None
    """A run's folder, to which the result is added for `gar report`."""
    contexts: int | None = None
    """How many observations to use; by default as many as the paper."""
    samples: int | None = None
    """Teacher chunks at each; by default as many as the paper."""
    groups: str | None = None
    """Channels that share a unit, as JSON: [{"name": "hand", "channels": [0, 1], "unit": "mm", "scale": 50}].
    """


@dataclass(kw_only=True)
class Diagnose(Analysis):
    """Measure how Gaussian a teacher is, before any fit."""

    observations: tuple[str, ...]
    """As for collect."""


@dataclass(kw_only=True)
class Analyze(Analysis):
    """Run the paper's analyses. With --out, run it again to do only those that are missing."""

    names: tyro.conf.Positional[
        tuple[Literal["identities", "features", "moments", "covariance", "sweep", "losses", "diversity"], ...]
    ]
    """moments and covariance need --policy; sweep and losses, --bank; diversity, --policy and --env."""
    observations: tuple[str, ...] = ()
    """As for collect.

    With --bank, the ones that it was collected from, of which its held-out ones are used.
    """
    policy: tuple[str, ...] = ()
    """Policies' folders. For diversity, also teacher and controls; the first is the baseline."""
    bank: Path | None = None
    """A folder that `gar collect` wrote."""
    env: str | None = None
    """For diversity: as for evaluate."""
    env_kwargs: str = "{}"
    """Its arguments, as JSON."""
    scenes: int = 2
    """For diversity: how many fixed starts."""
    runs: int = 32
    """For diversity: episodes from each."""


@dataclass(kw_only=True)
class Finetune(WithPolicy):
    """Improve a policy by PPO, with a KL term to it. Run it again to resume, or with more steps to go on."""

    policy: str
    """The prior's folder or Hub name."""
    env: str
    """A Gymnasium id, or module:function or file.py:function. Its rewards are what is maximised."""
    out: Path
    """A folder for the checkpoint, the logs and the fine-tuned policy."""
    env_kwargs: str = "{}"
    """Its arguments, as JSON."""
    steps: int = 1_000_000
    """Simulator steps in all."""
    student: Flag = False
    """Train a separate small network, which runs without the teacher, instead of the readouts."""
    kl_coef: float | None = None
    """The weight of the KL; by default PriorPPO's."""
    kl_target: float | None = None
    """Adapt that weight, to hold the KL near so many nats a decision."""
    num_envs: int = 8
    """Environments that share each pass of the teacher."""
    parallel: Flag = False
    """Give each environment its own process."""


@dataclass
class Report(Output):
    """Write report.html, and each figure and table as files, from whatever a run's folder holds."""

    run: tyro.conf.Positional[Path]
    """The folder. Evaluations and policies may lie in folders within it."""


@dataclass
class Info(Output):
    """Describe a policy, bank, teacher or evaluation."""

    path: tyro.conf.Positional[Path]
    """Its folder."""
