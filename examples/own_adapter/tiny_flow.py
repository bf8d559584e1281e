"""A model in a package of its own, which `load_teacher` opens once the package is installed.

`python -m tiny_flow FOLDER` writes a checkpoint with random weights.
"""

import json
import sys
from pathlib import Path

import torch
from gymnasium import spaces
from safetensors.torch import load_model, save_model
from torch import nn

from gar_gym import ActionLayout, FlowTeacher
from gar_gym.teachers import Adapter


class TinyFlow(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.trunk, self.head = nn.Linear(2, 16), nn.Linear(3, 16), nn.Linear(16, 2)

    def velocity(self, condition, x, t):
        inputs = torch.cat([x, t[:, None, None].expand(-1, x.shape[1], 1)], dim=-1)
        return self.head(torch.tanh(condition[:, None] + self.trunk(inputs))) - x


def load(folder, options):
    config, model = json.loads((folder / "config.json").read_text()), TinyFlow()
    load_model(model, folder / "model.safetensors")
    return FlowTeacher(
        model,
        encode=model.encoder,
        velocity=model.velocity,
        projection=model.head,
        num_steps=config["num_steps"],
        observation_space=spaces.Box(-10, 10, (2,)),
        layout=ActionLayout(horizon=8, dim=2, execute=options.execute),
        scale=0.1,
    )


ADAPTER = Adapter(load, options=["execute"])

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    (folder / "config.json").write_text(json.dumps({"type": "tiny_flow", "num_steps": 4}))
    save_model(TinyFlow(), folder / "model.safetensors")
