from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from gar_gym import ActionLayout, FlowTeacher, OneStepPolicy, TeacherPolicy, distill
from tests.models import LAYOUT, QUICK, SPACE, GaussianFlow, analytic_teacher, contexts

OBSERVATIONS = contexts(4)
NOISE = torch.randn(4, 6, 4, 2, generator=torch.Generator().manual_seed(0))


def test_samples_have_the_closed_form_moments():
    teacher = analytic_teacher()
    noise = torch.randn(4, 20_000, 4, 2, generator=torch.Generator().manual_seed(0))
    samples = teacher.sample(OBSERVATIONS, noise, max_rows=7001).flatten(2)
    mean, covariance = teacher.model.deployed(OBSERVATIONS, steps=5, execute=3)
    np.testing.assert_allclose(samples.mean(1), mean, atol=0.015)
    np.testing.assert_allclose(torch.stack([each.T.cov() for each in samples]), covariance, atol=0.008)
    assert teacher.model.encoded == 4


def test_one_step_is_the_mean_and_features_are_the_projections_input():
    teacher = analytic_teacher()
    features, one_step = teacher.probe(OBSERVATIONS, NOISE[0, 0])
    np.testing.assert_allclose(one_step.flatten(1), teacher.model.deployed(OBSERVATIONS, 5, 3)[0], atol=1e-5)
    np.testing.assert_allclose(features[..., :2], one_step - NOISE[0, 0, :3], atol=1e-5)


def test_either_time_direction_gives_the_same_policy():
    model = GaussianFlow(4, 2)
    backwards = analytic_teacher(
        model=model, velocity=lambda c, x, t: -model.velocity(c, x, 1 - t), noise_at=1
    )
    forwards = analytic_teacher(model=model)
    torch.testing.assert_close(backwards.sample(OBSERVATIONS, NOISE), forwards.sample(OBSERVATIONS, NOISE))
    torch.testing.assert_close(*(each.probe(OBSERVATIONS, NOISE[0, 0])[1] for each in (backwards, forwards)))


def test_padding_is_integrated_and_then_cut():
    padded = analytic_teacher(ActionLayout(4, 1, 3), noise_dim=2)
    expected = analytic_teacher().sample(OBSERVATIONS, NOISE)[..., :1]
    torch.testing.assert_close(padded.sample(OBSERVATIONS, NOISE), expected)


@pytest.mark.parametrize(
    ("projection", "axes", "arrange"),
    [
        (nn.Conv1d(5, 2, 1), None, lambda u: u.mT),
        (nn.Sequential(nn.Mish(), nn.Conv1d(5, 2, 1)), None, lambda u: u.mT),
        (nn.Identity(), None, lambda u: u.flatten(0, 1)),
        (nn.Identity(), "TBF", lambda u: u.transpose(0, 1)),
        (nn.Identity(), None, lambda u: torch.cat([torch.ones_like(u[:, :2]), u], dim=1)),
    ],
    ids=["channels first", "wrapped", "flattened", "tokens first", "extra tokens"],
)
def test_features_in_other_arrangements(projection, axes, arrange):
    model = GaussianFlow(4, 2)
    expected = analytic_teacher(model=model).probe(OBSERVATIONS, NOISE[0, 0])[0]
    model.out.register_forward_pre_hook(lambda _, args: [projection(arrange(args[0])), None][1])
    teacher = analytic_teacher(model=model, projection=projection, feature_axes=axes)
    torch.testing.assert_close(teacher.probe(OBSERVATIONS, NOISE[0, 0])[0], expected)


def test_units_per_step_delta_and_decode():
    plain = TeacherPolicy(analytic_teacher()).act(OBSERVATIONS, seed=0)
    scale = np.arange(1, 9).reshape(4, 2)
    shifted = analytic_teacher(scale=scale, offset=lambda observations: observations[:, :2])
    expected = OBSERVATIONS[:, None, :2] + scale[:3] * plain
    np.testing.assert_allclose(TeacherPolicy(shifted).act(OBSERVATIONS, seed=0), expected, atol=1e-5)
    decoded = analytic_teacher(decode=lambda x, observations: x.tanh() + observations[:, None, 2:])
    expected = analytic_teacher().sample(OBSERVATIONS, NOISE).tanh() + torch.tensor(
        OBSERVATIONS[:, None, None, 2:]
    )
    torch.testing.assert_close(decoded.sample(OBSERVATIONS, NOISE, max_rows=5), expected)


class Multimodal(nn.Module):
    """Images, text and state; dropout and batch norm; a nested condition; untidy habits."""

    SPACE = spaces.Dict(
        image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        instruction=spaces.Text(40),
        robot=spaces.Dict(state=spaces.Box(-1, 1, (3,), np.float64)),
    )

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(5), nn.Dropout(0.5)
        self.hidden, self.out = nn.Linear(14, 16), nn.Linear(16, 8)

    def encode(self, observations):
        torch.manual_seed(0)
        state = observations["robot"]["state"].mul_(2)
        assert observations["image"].dtype is torch.uint8
        brightness = observations["image"].to(state.dtype).mean((1, 2, 3))[:, None] / 255
        words = state.new_tensor([[len(text) / 10] for text in observations["instruction"]])
        return {"parts": (self.norm(torch.cat([state, brightness, words], dim=1)), None)}

    def velocity(self, condition, x, t):
        inputs = torch.cat([condition["parts"][0], x.mul_(0.5).flatten(1), t[:, None]], dim=1)
        return self.out(self.dropout(self.hidden(inputs).tanh())).view(x.shape)


def multimodal(count):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (count, 6, 6, 3), dtype=np.uint8)
    texts = ["öffne die Tür", "lift"] * (count // 2)
    return {
        "image": images,
        "instruction": texts,
        "robot": {"state": rng.normal(size=(count, 3))},
        "unused": 0,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_multimodal_model_is_distilled_and_left_as_it_was(device, dtype):
    model, observations = Multimodal().to(device, dtype), multimodal(40)
    model.hidden.eval()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    modes = [module.training for module in model.modules()]
    torch.manual_seed(5)
    random_states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    numpy_state = np.random.get_state()[1].copy()  # noqa: NPY002

    teacher = analytic_teacher(model=model, observation_space=Multimodal.SPACE)
    policy = distill(teacher, observations, samples=4, progress=False)
    chunks = policy.act(observations, deterministic=True)

    assert chunks.shape == (40, 3, 2) and policy.log_prob(observations, chunks).isfinite().all()
    np.testing.assert_array_equal(chunks, policy.act(observations, deterministic=True))
    np.testing.assert_array_equal(observations["robot"]["state"], multimodal(40)["robot"]["state"])
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert modes == [module.training for module in model.modules()] and not model.out._forward_pre_hooks
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_states[0], torch.get_rng_state()) and torch.is_grad_enabled()
    assert device == "cpu" or torch.equal(random_states[1], torch.cuda.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()  # noqa: NPY002


def test_delta_offsets_keep_float32_precision_under_bfloat16():
    model = GaussianFlow(4, 2).bfloat16()
    teacher = analytic_teacher(model=model, scale=0.0, offset=lambda observations: observations[:, :2])
    np.testing.assert_array_equal(OneStepPolicy(teacher).act([0.5, 301.25, 0.0])[0], [0.5, 301.25])


def test_threads_do_not_see_each_others_features():
    teacher, observations = analytic_teacher(), contexts(200)
    with ThreadPoolExecutor(4) as pool:
        features = list(
            pool.map(lambda row: teacher.probe(row[None], NOISE[0, 0])[0][0, 0, 2:], observations)
        )
    np.testing.assert_array_equal(np.stack(features), observations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projection": nn.Linear(2, 2)}, "projection .Linear. never ran"),
        ({"velocity": lambda c, x, t: x[:, :2]}, r"shaped like x, \(\d+, 4, 2\)"),
        ({"decode": lambda x, observations: x * torch.nan}, "returned NaN"),
        ({"offset": lambda observations: observations}, "offset returned shape"),
        ({"feature_axes": "TBF"}, "Check projection and feature_axes"),
        ({"scale": [1.0, 2.0, 3.0]}, r"scale must be a number or have shape \(2,\)"),
        ({"num_steps": 0}, "num_steps must be at least 1"),
        ({"noise_at": 2}, "noise_at must be 0 or 1"),
    ],
)
def test_a_wrong_teacher_is_named_and_leaves_nothing(options, message, tmp_path):
    model = GaussianFlow(4, 2)
    with pytest.raises(ValueError, match=message):
        distill(
            analytic_teacher(LAYOUT, model=model, **options),
            contexts(30),
            recipe=QUICK,
            bank=tmp_path / "bank",
        )
    assert model.training and not model.out._forward_pre_hooks and not list(tmp_path.iterdir())


def test_a_teacher_that_turns_nan_late_in_the_flow_is_caught():
    model = GaussianFlow(4, 2)
    teacher = analytic_teacher(
        model=model, velocity=lambda c, x, t: model.velocity(c, x, t) * (0.5 - t[0]).sqrt()
    )
    with pytest.raises(ValueError, match="velocity returned NaN"):
        distill(teacher, contexts(30), progress=False)


def test_an_offset_network_is_frozen_too():
    model = GaussianFlow(4, 2)
    model.base = nn.BatchNorm1d(2)
    OneStepPolicy(analytic_teacher(model=model, offset=lambda o: model.base(o[:, :2]))).act(OBSERVATIONS)
    assert model.base.training and model.base.num_batches_tracked == 0


def test_a_float64_buffer_does_not_set_the_models_type():
    model = nn.ModuleDict({"flow": GaussianFlow(4, 2)})
    model.register_buffer("statistics", torch.ones(2).double())
    flow = model["flow"]
    options = {"encode": flow.encode, "velocity": flow.velocity, "projection": flow.out, "num_steps": 5}
    assert (
        FlowTeacher(model, observation_space=SPACE, layout=LAYOUT, **options).placement()[1] is torch.float32
    )
