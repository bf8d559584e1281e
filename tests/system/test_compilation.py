import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch._dynamo.utils import counters

from gar_gym import TeacherPolicy, distill
from gar_wrappers.simulator import instruction_space
from tests.diffusing import diffusion_teacher, restarting_teacher
from tests.models import BRIEF, DEVICES, GRIPPER_LAYOUT, QUICK, SPACE, analytic_teacher, contexts


def graphs():
    return counters["stats"]["unique_graphs"]


def uncounted(teacher):
    """The analytic model counts its calls, which a graph would be made anew for."""
    teacher.model.evaluations = teacher.model.encoded = torch.zeros(())
    return teacher


@DEVICES
def test_compiled_equals_eager_and_leaves_no_trace(device):
    teacher = analytic_teacher(GRIPPER_LAYOUT, scale=[2.0, 1.0, -0.5], offset=lambda o: o.sqrt())
    eager = distill(uncounted(teacher).to(device), abs(contexts(200)), recipe=BRIEF, progress=False)
    compiled, observations, before = eager.compile(), abs(contexts(4, seed=1)), graphs()
    for observation in observations:
        np.testing.assert_allclose(compiled.act(observation), eager.act(observation), atol=1e-5)
    (broad := eager.draw_noise(4, 0))[0, -1] = -4  # the rare draw of the broad component
    for rows in (1, 4):
        assert graphs() == before + 1
        chunks = (each.act_from_noise(observations[:rows], broad[:rows]) for each in (compiled, eager))
        np.testing.assert_allclose(*chunks, atol=1e-5)
    # Both are made before either is read: a CUDA graph's next run would write over the first.
    kept = [compiled.distribution(observation) for observation in observations[:2]]
    for distribution, observation in zip(kept, observations, strict=False):
        chunk = eager.act(observation)
        torch.testing.assert_close(
            distribution.log_prob(chunk), eager.log_prob(observation, chunk), atol=1e-3, rtol=1e-4
        )
    with pytest.raises(ValueError, match="offset returned NaN"):
        compiled.act(-observations[0])
    assert teacher.model.training and "forward" not in vars(teacher.model.out)
    assert compiled.identity() == eager.identity()


@DEVICES
def test_new_instructions_do_not_compile_again(device):
    def encode(observations):
        (words,) = {len(text.split()) for text in observations["instruction"]}
        return observations["state"][:, None] * torch.linspace(0, 1, words, device=device)[:, None]

    model = uncounted(analytic_teacher()).model
    teacher = analytic_teacher(
        model=model,
        encode=encode,
        velocity=lambda tokens, x, t: model.velocity(tokens.sum(1), x, t),
        observation_space=spaces.Dict(state=SPACE, instruction=instruction_space()),
    ).to(device)
    eager = distill(teacher, {"state": contexts(60), "instruction": "a b"}, recipe=QUICK, progress=False)
    compiled, counts = eager.compile(), []
    for words in range(2, 14):
        observation = {"state": contexts(1)[0], "instruction": f"w{words} " * words}
        np.testing.assert_allclose(
            compiled.act(observation, seed=0), eager.act(observation, seed=0), atol=1e-4
        )
        counts.append(graphs())
    assert counts[0] < counts[1] == counts[-1]


def test_the_teacher_compiles_too_even_in_another_process():
    eager = TeacherPolicy(uncounted(analytic_teacher()))
    compiled, before = pickle.loads(pickle.dumps(eager.compile())), graphs()
    np.testing.assert_allclose(compiled.act(contexts(3), seed=0), eager.act(contexts(3), seed=0), atol=1e-5)
    assert graphs() == before + 1


@DEVICES
@pytest.mark.parametrize("make", [diffusion_teacher, restarting_teacher])
def test_any_sampler_compiles(make, device, monkeypatch):
    if device == "cpu":  # tracing is what differs by sampler
        monkeypatch.setattr(
            torch, "compile", lambda call, compile=torch.compile, **_: compile(call, backend="aot_eager")
        )
    teacher = uncounted(make()).to(device)
    gar = distill(teacher, contexts(60), recipe=BRIEF, progress=False)
    for eager in (gar, TeacherPolicy(teacher)):
        compiled, before = eager.compile(), graphs()
        for seed in range(3):
            np.testing.assert_allclose(
                *(each.act(contexts(2), seed=seed) for each in (compiled, eager)), atol=1e-4
            )
        assert graphs() == before + 1
