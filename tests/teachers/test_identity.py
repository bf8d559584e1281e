"""A policy runs only on the teacher that it was fitted to."""

import json
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.tasks import TEACHERS
from gar_gym import ActionLayout, Command, FlowTeacher, GARPolicy, distill, evaluate, load_teacher
from gar_gym.cli import main
from gar_gym.sb3 import PriorPPO
from gar_gym.serving import PolicyServer
from gar_gym.teachers.fingerprint import fingerprint
from gar_gym.teachers.verification import verify
from gar_wrappers.identity import differences
from tests.models import BRIEF, DEVICES, LAYOUT, QUICK, SPACE, Drift, GaussianFlow, analytic_teacher, contexts
from tests.test_files import FIXTURES
from tests.test_files import teacher as fixtures_teacher

UNBOUNDED = spaces.Box(-np.inf, np.inf, (3,))


def changes(first, second):
    return differences(json.loads(json.dumps(fingerprint(first))), fingerprint(second))


def edited(part, size, channel=0, device="cpu"):
    """A teacher with one part moved by ``size``; by zero, it is the same teacher, written otherwise."""
    model, one = GaussianFlow(4, 2).to(device), torch.eye(3, device=device)[channel]
    options = {
        "gain": {"encode": lambda o: o * (1 + size * one)},
        "shift": {"encode": lambda o: o + size * one},
        "negative side": {"encode": lambda o: o + size * o.clamp(max=0) * one},
        "corner": {"encode": lambda o: o + 10 * size * (o[:, :1] > 0) * (o[:, 1:2] < 0) * one},
        "late in the flow": {
            "velocity": lambda c, x, t: model.velocity(c, x, t) + 5 * size * (t[:, None, None] > 0.7)
        },
        "noise": {"velocity": lambda c, x, t: model.velocity(c, x * (1 + size), t)},
        "last step": {"decode": lambda x, o: x + size * (torch.arange(4, device=device) == 2)[:, None]},
        "offset": {"offset": lambda o: size * o[:, :2].abs()},
    }[part]
    return analytic_teacher(model=model, **options)


PARTS = st.sampled_from(
    ["gain", "shift", "negative side", "corner", "late in the flow", "noise", "last step", "offset"]
)


@given(PARTS, st.floats(0.003, 1), st.integers(0, 2))
def test_any_change_that_moves_the_actions_is_noticed_and_rounding_is_not(part, size, channel):
    assert changes(edited(part, 0, channel), edited(part, size, channel))
    assert not changes(edited(part, 0, channel), edited(part, 1e-7, channel))


def test_changes_far_from_the_origin_and_in_pictures_and_text_are_noticed():
    def teacher(space, encode):
        return analytic_teacher(observation_space=space, encode=encode)

    pictures, texts = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Dict(task=spaces.Text(99))

    def capitals(words):
        return torch.tensor([[sum(map(str.isupper, each)) / 9] * 3 for each in words])

    for space, first, second in [
        (UNBOUNDED, lambda o: o / 512, lambda o: o.clamp(max=400) / 512),
        (
            spaces.Box(2000, 2010, (3,)),
            lambda o: (o / 2000).sin(),
            lambda o: (o.clamp(max=2005) / 2000).sin(),
        ),
        (
            pictures,
            lambda o: o[:, :4].float().mean((1, 2)) / 255,
            lambda o: o.flip(-1)[:, :4].float().mean((1, 2)) / 255,
        ),
        (
            pictures,
            lambda o: o[:, :, :4].float().mean((1, 2)) / 255,
            lambda o: o[:, :, 4:].float().mean((1, 2)) / 255,
        ),
        (texts, lambda o: capitals(o["task"]), lambda o: capitals([each.lower() for each in o["task"]])),
    ]:
        assert changes(teacher(space, first), teacher(space, second))


def test_bounds_and_keys_that_nothing_reads_are_no_change():
    assert not changes(analytic_teacher(), analytic_teacher(observation_space=UNBOUNDED))
    first, second = (
        analytic_teacher(observation_space=spaces.Dict(state=SPACE, **more), encode=lambda o: o["state"])
        for more in ({}, {"extra": UNBOUNDED})
    )
    assert not changes(first, second)


@pytest.mark.parametrize("name", ["lift", "pusht", "libero", "metaworld"])
def test_a_real_teacher_is_itself_under_other_arithmetic(name):
    """float64 stands in for another processor's rounding."""
    single, double = (load_teacher(TEACHERS / name) for _ in range(2))
    double.model.double()
    assert changes(single, double) == ["weights"]


class Shrunk(FlowTeacher):
    def sample(self, batch, noise, *options):
        return super().sample(batch, 0.9 * noise, *options)


def test_a_subclass_with_another_sampler_is_another_teacher(markov_policy):
    other = analytic_teacher()
    other.__class__ = Shrunk
    with pytest.raises(ValueError, match="another teacher.*its actions on test inputs"):
        GARPolicy(other, markov_policy.readouts)


def test_a_model_that_rejects_every_test_input_is_known_by_its_code():
    def teacher(gain):
        def encode(observations):
            return (
                gain
                * observations["state"]
                * torch.tensor([[{"lift": 1.0}[each]] for each in observations["task"]])
            )

        return analytic_teacher(
            observation_space=spaces.Dict(state=SPACE, task=spaces.Text(9)), encode=encode
        )

    policy = distill(teacher(1.0), {"state": contexts(40), "task": "lift"}, recipe=BRIEF, progress=False)
    assert GARPolicy(teacher(1.0), policy.readouts).act({"state": contexts(1)[0], "task": "lift"}).shape == (
        3,
        2,
    )
    with pytest.raises(ValueError, match="its code"):
        GARPolicy(teacher(0.9), policy.readouts)


CHANGES = {
    "an optimiser's step": lambda world: world.teacher.model.intercept.detach().add_(0.1),
    "an edit through data": lambda world: world.teacher.model.slope.data.mul_(1.0001),
    "a variable": lambda world: setattr(world, "gain", 0.9),
    "a module outside": lambda world: world.encoder.bias.data.add_(0.01),
    "a setting": lambda world: setattr(world.teacher, "num_steps", 4),
    "a function": lambda world: setattr(world.teacher, "encode", lambda o: o),
}


@pytest.fixture
def world():
    found = SimpleNamespace(gain=1.0, encoder=nn.Linear(3, 3))
    found.teacher = analytic_teacher(encode=lambda o: found.gain * found.encoder(o))
    found.policy = distill(found.teacher, contexts(40), recipe=BRIEF, progress=False)
    return found


@pytest.mark.parametrize("change", CHANGES)
def test_a_policy_whose_teacher_has_changed_is_refused(world, change, tmp_path):
    policy, model = world.policy, PriorPPO("ReadoutPolicy", Drift(), world.policy, n_steps=4)
    control = policy.mean_only()
    CHANGES[change](world)
    for use in (
        lambda: policy.save(tmp_path),
        lambda: policy.save_pretrained(tmp_path),
        lambda: evaluate(policy, Drift, 1),
        lambda: evaluate(control, Drift, 1),
        lambda: PolicyServer(policy, port=0),
        lambda: PriorPPO("ReadoutPolicy", Drift(), policy),
        model.to_gar,
        lambda: model.learn(1),
    ):
        with pytest.raises(ValueError, match="another teacher"):
            use()
    assert not list(tmp_path.iterdir())


def test_acting_notices_training_at_once_and_goes_on_if_it_is_undone(world):
    policy, model = world.policy, world.teacher.model
    expected, saved = policy.act(contexts(2), seed=0), deepcopy(model.state_dict())
    model.load_state_dict(GaussianFlow(4, 2, seed=1).state_dict())
    for use in (policy.act, policy.distribution, policy.mean_only().act):
        with pytest.raises(ValueError, match="differs in weights"):
            use(contexts(2))
    model.load_state_dict(saved)
    np.testing.assert_array_equal(policy.act(contexts(2), seed=0), expected)


def test_a_policy_of_format_1_gains_the_stronger_identity(tmp_path):
    GARPolicy.load(FIXTURES / "policy", teacher := fixtures_teacher()).save(tmp_path)
    late = teacher.velocity
    teacher.velocity = lambda c, x, t: late(c, x, t) + (t[:, None, None] > 0.7)
    with pytest.raises(ValueError, match="its actions on test inputs"):
        GARPolicy.load(tmp_path, teacher)


def test_a_policy_of_format_1_opens_after_the_default_threshold_moved():
    teacher = analytic_teacher(
        ActionLayout(4, 3, 3, [Command(1, off=0, on=1)]), model=fixtures_teacher().model
    )
    with pytest.warns(UserWarning, match="threshold of 0"):
        assert set(GARPolicy.load(FIXTURES / "threshold-policy", teacher).act(contexts(50))[..., 1].flat) == {
            0,
            1,
        }


def test_a_guided_policy_of_format_1_acts_as_it_did():
    model = fixtures_teacher().model

    def velocity(c, x, t):
        return 1.5 * model.velocity(c, x, t) - 0.5 * model.velocity(0.5 * c, x, t)

    policy = GARPolicy.load(
        FIXTURES / "guided-policy", analytic_teacher(ActionLayout(4, 3, 3), model=model, velocity=velocity)
    )
    expected = json.loads((FIXTURES / "guided-policy/expected.json").read_text())
    np.testing.assert_allclose(policy.act(contexts(2), deterministic=True), expected, atol=1e-4)


def test_trained_readouts_lose_the_old_fits_figures(markov_policy, tmp_path, capsys):
    policy = deepcopy(markov_policy)
    assert policy.readouts.double().float().summary["held_out"]["mean_error"]
    optimizer = torch.optim.SGD(policy.readouts.requires_grad_().parameters(), 0.01)
    policy.log_prob(contexts(8), policy.act(contexts(8))).mean().neg().backward()
    optimizer.step()
    policy.save_pretrained(tmp_path)
    assert main(["info", str(tmp_path)]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "README.md").read_text()):
        assert "trained further" in text and "error" not in text
    assert GARPolicy.load(tmp_path, policy.teacher).readouts.average_factor is None


@pytest.mark.parametrize("recipe", [BRIEF, QUICK])
def test_readouts_are_ordinary_modules(recipe, tmp_path):
    from torch.nn.utils import prune

    policy = distill(analytic_teacher(LAYOUT), contexts(200), recipe=recipe, components=1, progress=False)
    readouts, passed, calls = policy.readouts, policy.teacher_pass(contexts(3))[:2], []
    usual = readouts(*passed)[0].loc
    shifted = {name: part + 0.1 for name, part in readouts.named_parameters()}
    swapped = torch.func.functional_call(readouts, shifted, passed)[0].loc
    assert not torch.allclose(swapped, usual) and torch.equal(readouts(*passed)[0].loc, usual)
    readouts.load_state_dict(shifted, strict=False, assign=True)
    torch.testing.assert_close(readouts(*passed)[0].loc, swapped)
    layer = next(module for module in readouts.modules() if isinstance(module, nn.Linear))
    for module in (readouts, layer):
        module.register_forward_hook(lambda *_: calls.append(1))
    prune.l1_unstructured(layer, "weight", 0.5)
    assert policy.act(contexts(1)).shape == (1, 3, 2) and len(calls) == 2
    with pytest.raises(ValueError, match="prune.remove"):
        policy.save(tmp_path)
    prune.remove(layer, "weight")
    policy.save(tmp_path)
    np.testing.assert_array_equal(
        GARPolicy.load(tmp_path, policy.teacher).act(contexts(2), True), policy.act(contexts(2), True)
    )


def instructed(lookup):
    return analytic_teacher(
        observation_space=spaces.Dict(state=SPACE, task=spaces.Text(9)),
        encode=lambda o: o["state"] + torch.tensor([[lookup(each)] for each in o["task"]]),
    )


@pytest.mark.parametrize("strict", [True, False])
def test_a_table_of_tasks_is_tried_on_its_own_strings(strict):
    def teacher(table):
        return instructed(lambda text: table[text] if strict else table.get(text, 0))

    assert changes(teacher({"go left": 0, "go right": 1}), teacher({"go left": 1, "go right": 0}))
    assert not changes(teacher({"go left": 0, "go right": 1}), teacher({"go right": 1, "go left": 0}))


def test_a_cache_that_fills_is_no_change():
    cache = {}
    teacher = instructed(lambda text: cache.setdefault(text, torch.tensor(int(text[5:]) / 9)))
    before = fingerprint(teacher)
    teacher.condition(teacher.reader.read({"state": contexts(1), "task": ["task 3"]})[0])
    assert cache and not differences(before, fingerprint(teacher))


@pytest.mark.parametrize("functional", [False, True])
def test_weights_outside_the_model_count_where_no_test_input_reaches(functional):
    def teacher(edit):
        rows = nn.Embedding.from_pretrained(torch.zeros(1000, 3))
        rows.weight[777] = edit
        look_up = partial(nn.functional.embedding, weight=rows.weight) if functional else rows
        return analytic_teacher(
            observation_space=spaces.Dict(state=SPACE, task=spaces.Discrete(1000)),
            encode=lambda o: o["state"] + look_up(o["task"].long()) * rows.embedding_dim,
        )

    assert not changes(teacher(0.0), teacher(0.0))
    assert "weights outside the model" in changes(teacher(0.0), teacher(0.5))[0]


@DEVICES
def test_acting_notices_a_fused_optimiser(world, device):
    policy = world.policy.to(device)
    policy.act(contexts(1))
    weights = [*world.teacher.model.parameters(), *world.encoder.parameters()]
    sum(weight.sum() for weight in weights).backward()
    torch.optim.AdamW(weights, fused=True).step()
    with pytest.raises(ValueError, match="differs in weights"):
        policy.act(contexts(1))


@DEVICES
def test_the_callers_autocast_neither_changes_a_teacher_nor_blunts_later_checks(device):
    teacher, usual = analytic_teacher().to(device), fingerprint(analytic_teacher().to(device))
    with torch.autocast(device):
        assert fingerprint(teacher) == usual and all(check.passed for check in verify(teacher))
    assert fingerprint(teacher) == usual and teacher.is_precise


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("name", ["lift", "pusht", "libero", "metaworld"])
def test_a_real_teacher_is_itself_on_a_gpu(name, precision, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    on_cpu, on_gpu = (load_teacher(TEACHERS / name, device=device) for device in ("cpu", "cuda"))
    recorded = fingerprint(on_cpu)
    torch.set_float32_matmul_precision(precision)
    assert not differences(recorded, fingerprint(on_gpu)) and all(check.passed for check in verify(on_gpu))


@pytest.mark.gpu
@given(PARTS, st.floats(0.003, 1), st.integers(0, 2))
def test_a_gpu_notices_the_changes_that_a_cpu_does(part, size, channel):
    assert changes(edited(part, 0, channel), edited(part, size, channel, "cuda"))
    assert not changes(edited(part, 0, channel), edited(part, 1e-7, channel, "cuda"))
