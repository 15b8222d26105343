"""The plain trainer with LoRA, as B A added to transformers' own weights."""

import torch
from plain import PlainTrainer
from torch.nn.utils.parametrize import register_parametrization

from rlmega.megatron.lora import initial_down

RANK = 4
LORA = {"actor.lora.rank": RANK, "actor.lora.alpha": 12, "actor.lr": 3e-3, "algorithm.kl_loss_coef": 0.1}
MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}


class Added(torch.nn.Module):
    """Pairs for the projections of these names. Only their random start is taken from rlmega."""

    def __init__(self, names, outputs, inputs, arrange):
        super().__init__()
        self.downs = torch.nn.Parameter(torch.stack([initial_down(0, name, RANK, inputs) for name in names]))
        self.ups = torch.nn.Parameter(torch.zeros(len(names), outputs, RANK))
        self.arrange = arrange

    def forward(self, weight):
        return weight + self.arrange(self.ups @ self.downs).reshape(weight.shape) * 12 / RANK


def adapt_experts(module, path, kind):
    count = len(module.down_proj)
    turned = kind == "gpt_oss"
    hidden, units = module.down_proj.shape[1:][:: -1 if turned else 1]

    def names(*projections):
        if kind == "mixtral":
            stem = path.replace(".mlp.", ".block_sparse_moe.")
            return [f"{stem}.{expert}.{MIXTRAL[each]}" for expert in range(count) for each in projections]
        return [f"{path}.{expert}.{each}_proj" for expert in range(count) for each in projections]

    def widening(changes):
        return changes.unflatten(0, (count, 2)).permute(0, 3, 2, 1) if turned else changes

    register_parametrization(module, "gate_up_proj", Added(names("gate", "up"), units, hidden, widening))
    register_parametrization(module, "down_proj", Added(names("down"), hidden, units, lambda x: x.mT if turned else x))


class AddingTrainer(PlainTrainer):
    def __init__(self, config, steps):
        super().__init__(config, steps)
        self.actor.requires_grad_(False)
        for path, module in list(self.actor.named_modules()):
            if isinstance(module, torch.nn.Linear) and "proj" in path:
                register_parametrization(module, "weight", Added([path], *module.weight.shape, lambda x: x))
            if path.endswith(".experts"):
                adapt_experts(module, path, self.actor.config.model_type)
        self.optimizers["actor"].param_groups[0]["params"] += [p for p in self.actor.parameters() if p.requires_grad]
        AddingTrainer.last = self
