"""Score chunks by their exact likelihood, under the reference PushT teacher."""

from pathlib import Path

import numpy as np
from torch.distributions import kl_divergence

from gar_gym import TeacherPolicy, distill
from gar_gym.teachers import FlowTransformer

teacher = FlowTransformer.load(Path(__file__).parents[1] / "benchmarks/teachers/pusht").teacher()
# This teacher sees two frames of: agent x, y; block x, y, angle.
state = np.array([[150.0, 400.0, 240.0, 290.0, 0.6]] * 2)
nearby = state + np.random.default_rng(0).normal(0, [10, 10, 10, 10, 0.1], (400, 1, 5))
policy = distill(teacher, nearby, components=1)  # one Gaussian has an exact entropy and KL

chunk = TeacherPolicy(teacher).act(state, seed=0)  # [8, 2]: targets in pixels
distribution = policy.distribution(state)  # one pass of the teacher; scoring needs no more
candidates = {"the teacher's chunk": chunk, "it, backwards": chunk[::-1], "it, 30 pixels off": chunk + 30}
for name, candidate in candidates.items():
    print(f"log density of {name}: {distribution.log_prob(candidate):.1f}")
print(f"entropy: {distribution.entropy():.1f} nats")
print(f"KL to a nearby state: {kl_divergence(distribution, policy.distribution(nearby[0])):.1f} nats")
