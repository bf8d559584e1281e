"""Distil a policy whose sampler is your own: here, one that adds fresh noise after each jump."""

from own_teacher import load_model, make_env, make_observations

from gar_gym import ActionLayout, Sampler, Teacher, TeacherPolicy, distill, evaluate


class Jumps(Sampler):
    passes = draws = 3
    probe_times = (0.0, 0.4, 0.8)

    def sample(self, network, noise):
        x = noise[:, 0]
        for draw, time in enumerate(self.probe_times):
            x = self.predict(network, noise[:, draw].lerp(x, time), time)
        return x

    def predict(self, network, x, time):
        return x + (1 - time) * network(x, time)


if __name__ == "__main__":
    model = load_model()
    teacher = Teacher(
        model,
        encode=model.encoder,
        network=model.velocity,
        sampler=Jumps(),
        projection=model.head,
        observation_space=make_env().observation_space,
        layout=ActionLayout(horizon=4, dim=2),
        scale=0.12,
    )
    policy = distill(teacher, make_observations(400), samples=8)
    print("teacher success:", evaluate(TeacherPolicy(teacher), make_env, 50).success.estimate)
    print("GAR success:", evaluate(policy, make_env, 50).success.estimate)
