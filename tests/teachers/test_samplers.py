"""Each sampler against an independent one."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from gar_gym import ActionLayout, DiffusionTeacher, GARPolicy, OneStepPolicy, TeacherPolicy, distill, verify
from gar_gym.teachers.fingerprint import fingerprint
from gar_wrappers.identity import differences
from tests.diffusing import Restarting, ddpm, diffusion_teacher, restarting_teacher
from tests.models import BRIEF, GaussianFlow, analytic_teacher, contexts
from tests.test_files import FIXTURES
from tests.test_files import teacher as fixtures_teacher

GRIDS = st.lists(st.integers(1, 99), max_size=4, unique=True).map(
    lambda cuts: np.r_[0, sorted(cuts), 100] / 100
)
ONE = contexts(1)


def textbook_step(solver, f, x, t, h):
    k1 = f(x, t)
    k2 = f(x + h / 2 * k1, t + h / 2)
    k3 = f(x + h / 2 * k2, t + h / 2)
    slopes = {
        "euler": k1,
        "midpoint": k2,
        "heun": (k1 + f(x + h * k1, t + h)) / 2,
        "rk4": (k1 + 2 * k2 + 2 * k3 + f(x + h * k3, t + h)) / 6,
    }
    return x + h * slopes[solver]


@given(st.sampled_from(["euler", "midpoint", "heun", "rk4"]), GRIDS, st.booleans())
def test_each_solver_is_the_textbooks_on_any_grid(solver, times, backwards):
    model = GaussianFlow(4, 2)

    def reference(c, x):
        for t, h in zip(times, np.diff(times), strict=False):
            x = textbook_step(solver, lambda x, t: model.velocity(c, x, torch.full((len(x),), t)), x, t, h)
        return x

    options = {"noise_at": 1, "velocity": lambda c, x, t: -model.velocity(c, x, 1 - t)} if backwards else {}
    teacher = analytic_teacher(
        model=model, num_steps=None, solver=solver, times=times, reference=reference, **options
    )
    assert max(check.error for check in verify(teacher)) < 1e-5
    before = model.evaluations
    teacher.sample(ONE, torch.zeros(1, 1, 4, 2))
    assert model.evaluations - before == teacher.sampler.passes


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("heun", 2), ("rk4", 4)])
def test_each_solver_approaches_scipys_solution_at_its_order(solver, order):
    model, start = GaussianFlow(4, 2), torch.linspace(-2, 2, 8)
    exact = solve_ivp(lambda t, x: 3 * np.sin(x + 3 * t), (0, 1), start, rtol=1e-10, atol=1e-10).y[:6, -1]

    def error(steps):
        def velocity(c, x, t):
            return 3 * (x + 3 * t[:, None, None]).sin()

        teacher = analytic_teacher(model=model, velocity=velocity, solver=solver, num_steps=steps)
        return np.linalg.norm(teacher.sample(ONE, start.view(1, 1, 4, 2)).flatten().numpy() - exact)

    assert np.log2(error(12) / error(24)) == pytest.approx(order, abs=0.35)


def diffusers_loop(model, scheduler, observations, x, **options):
    for timestep in scheduler.timesteps:
        output = model.denoise(model.mean(observations), x, timestep.expand(len(x)))
        x = scheduler.step(output, timestep, x, **options).prev_sample
    return x


@given(
    st.sampled_from([(DDPMScheduler, {}), (DDIMScheduler, {}), (DDIMScheduler, {"eta": 0.7})]),
    st.sampled_from(["epsilon", "sample", "v_prediction"]),
    st.sampled_from([{"clip_sample": False}, {}, {"clip_sample_range": 0.1}, {"thresholding": True}]),
    st.sampled_from(["leading", "trailing"]),
    st.sampled_from([1, 5, 20]),
)
def test_diffusion_is_diffusers_own_loop(kind, prediction, clipping, spacing, steps):
    (make, options), seeded = kind, torch.Generator().manual_seed(0)
    scheduler = make(20, 0.01, 0.3, prediction_type=prediction, timestep_spacing=spacing, **clipping)
    teacher, before = diffusion_teacher(scheduler, num_steps=steps, **options), torch.get_rng_state()
    assert scheduler.num_inference_steps is None
    noise = torch.stack([torch.randn(3, 4, 2, generator=seeded) for _ in range(teacher.sampler.draws)], 1)
    ours = teacher.sample(contexts(3), noise[:, None])[:, 0]
    assert torch.equal(before, torch.get_rng_state())

    scheduler.set_timesteps(steps)
    loop, x = partial(diffusers_loop, teacher.model, scheduler, **options), torch.empty(3, 4, 2)
    theirs = loop(torch.tensor(contexts(3)), x.normal_(generator=seeded.manual_seed(0)), generator=seeded)
    torch.testing.assert_close(ours, theirs[:, 1:3])
    teacher.reference = loop
    assert max(check.error for check in verify(teacher)) < 1e-4

    if "thresholding" not in clipping:
        timestep, mean = scheduler.timesteps[steps // 2], teacher.condition(ONE)
        output = teacher.model.denoise(mean, x[:1], timestep[None])
        clean = scheduler.step(output, timestep, x[:1]).pred_original_sample
        torch.testing.assert_close(teacher.probe(ONE, x[0], steps // 2 / steps)[1], clean[:, 1:3])


def test_verify_catches_another_scheduler_or_start():
    scheduler, model = ddpm(), diffusion_teacher().model
    reference = partial(diffusers_loop, model, scheduler)
    assert verify(diffusion_teacher(reference=reference))[1].passed
    for wrong in (
        diffusion_teacher(ddpm(variance_type="fixed_large"), reference=reference),
        diffusion_teacher(num_steps=10, reference=reference),
        diffusion_teacher(reference=lambda *given: reference(*given)[:, :2]),
    ):
        assert not verify(wrong)[1].passed


def test_timesteps_that_were_set_are_the_default():
    (scheduler := ddpm()).set_timesteps(timesteps=[19, 7, 2])
    assert diffusion_teacher(scheduler).num_steps == 3 and diffusion_teacher().num_steps == 20


@pytest.mark.parametrize("make", [diffusion_teacher, restarting_teacher])
def test_a_rows_seed_fixes_every_draw(make):
    policy, observations = TeacherPolicy(make()), contexts(3)
    chunks = policy.act(observations, seed=[4, 5, 6])
    np.testing.assert_allclose(policy.act(observations[1], seed=[5]), chunks[1], atol=1e-5)
    assert not np.allclose(policy.act(observations[1], seed=[7]), chunks[1], atol=1e-3)


def test_a_sampler_that_draws_noise_of_its_own_is_refused():
    class Noisy(Restarting):
        def sample(self, network, noise):
            return super().sample(network, noise + 0.1 * torch.randn_like(noise))

    with pytest.raises(ValueError, match="draws random numbers"):
        TeacherPolicy(restarting_teacher(Noisy()))


@given(st.integers(0, 3), st.integers(1, 4))
def test_start_chooses_the_same_steps_of_actions_features_scale_and_offset(start, execute):
    if start + execute > 4:
        with pytest.raises(ValueError, match=f"start={start} plus execute={execute} exceeds horizon=4"):
            ActionLayout(4, 2, execute, start=start)
        return
    steps = torch.arange(1.0, 9).view(4, 2)
    options = {"scale": steps, "offset": lambda o: o[:, :1, None] * steps, "decode": lambda x, _: x + steps}
    whole, part = (
        analytic_teacher(layout, **options)
        for layout in (ActionLayout(4, 2), ActionLayout(4, 2, execute, start=start))
    )
    kept = slice(start, start + execute)
    for policy in (TeacherPolicy, OneStepPolicy):
        np.testing.assert_allclose(policy(part).act(ONE, seed=0), policy(whole).act(ONE, seed=0)[:, kept])
    torch.testing.assert_close(part.probe(ONE, steps)[0], whole.probe(ONE, steps)[0][:, kept])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (partial(analytic_teacher, num_steps=None, times=times), "times must rise from 0")
            for times in ([0, 0.5], [1, 0], [0, 0.5, 0.5, 1], [0.1, 1], [0, np.nan, 1], [])
        ],
        (partial(analytic_teacher, times=[0, 1]), "Give only one"),
        (partial(analytic_teacher, solver="dopri5"), "solver 'dopri5'"),
        (partial(diffusion_teacher, DPMSolverMultistepScheduler()), "DPMSolverMultistepScheduler is not"),
        (partial(diffusion_teacher, ddpm(variance_type="learned")), "variance_type 'learned'"),
        (partial(diffusion_teacher, ddpm(prediction_type="flow")), "prediction_type 'flow'"),
        (partial(diffusion_teacher, num_steps=21), "exceeds the 20 steps"),
        (partial(diffusion_teacher, DDIMScheduler(20, steps_offset=1)), "steps_offset=1"),
        (partial(diffusion_teacher, eta=0.5), "only DDIMScheduler"),
    ],
)
def test_what_cannot_be_served_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_another_sampler_is_another_teacher():
    usual = fingerprint(diffusion_teacher())
    assert isinstance(same := diffusion_teacher(), DiffusionTeacher) and not differences(
        usual, fingerprint(same)
    )
    for other in (
        diffusion_teacher(ddpm(variance_type="fixed_large")),
        diffusion_teacher(DDIMScheduler.from_config(ddpm().config)),
        diffusion_teacher(layout=ActionLayout(4, 2, 2)),
    ):
        assert differences(usual, fingerprint(other))


@pytest.mark.parametrize("options", [{"solver": "heun"}, {"times": [0, 0.1, 0.2, 0.3, 0.4, 1]}])
def test_a_policy_of_format_1_knows_that_its_teacher_took_equal_euler_steps(options):
    teacher = fixtures_teacher()
    teacher.sampler = analytic_teacher(**options).sampler
    with pytest.raises(ValueError, match="differs in (sampler|times)"):
        GARPolicy.load(FIXTURES / "policy", teacher)


@pytest.mark.parametrize(
    "renoised",
    [
        lambda end: end / 2 + torch.randn_like(end) / 2,
        lambda end: torch.normal(end / 2, 0.5),
        lambda end: torch.distributions.Normal(end / 2, 0.5).sample(),
        lambda end: torch.distributions.Normal(end / 2, 0.5).rsample(),
        lambda end: end / 2 + torch.empty_like(end).normal_(std=0.5),
    ],
)
def test_a_reference_may_draw_its_noise_in_any_of_torchs_ways(renoised):
    teacher, times = restarting_teacher(), torch.tensor([[0], [0.5]])

    def reference(c, x, renoised=renoised):
        x = renoised(x + teacher.network(c, x, times[0]))
        return x + teacher.network(c, x, times[1]) / 2

    teacher.reference = reference
    assert verify(teacher)[1].error < 1e-5
    teacher.reference = partial(reference, renoised=lambda end: end / 2 + torch.randn(3, *end.shape)[0] / 2)
    assert "0 times, and this sampler does so 1 times" in verify(teacher)[1].cause


def test_a_sampler_may_work_in_place_and_name_its_settings_as_it_likes(tmp_path):
    class InPlace(Restarting):
        def predict(self, network, x, time):
            return x.add_(network(x, time), alpha=1 - time)

        def identity(self):
            return {"noise_at": (0, 1)}

    first, second = (
        distill(restarting_teacher(each), contexts(40), recipe=BRIEF, progress=False)
        for each in (InPlace(), Restarting())
    )
    first.save(tmp_path)
    np.testing.assert_allclose(
        GARPolicy.load(tmp_path, first.teacher).act(ONE, seed=0), second.act(ONE, seed=0), atol=1e-3
    )


def test_a_decoding_that_hides_where_its_steps_begin_is_refused():
    with pytest.raises(ValueError, match="With start=1, a chunk must hold all 4 steps"):
        OneStepPolicy(diffusion_teacher(decode=lambda x, _: x[:, :3])).act(ONE)


def test_the_raw_prediction_of_a_diffusion_teacher_is_made_where_there_is_signal():
    assert OneStepPolicy(diffusion_teacher()).time == 0.5 and OneStepPolicy(analytic_teacher()).time == 0
