"""A teacher beside episodes, sampling sets, LoRA and images, against plain transformers."""

import torch
from adding import LORA, AddingTrainer
from episodes import EpisodeTrainer
from plain import _mask, assert_trains_like_transformers
from plain_distiller import PlainDistiller
from recipes import GRPO, layout, tiny
from seeing import SeeingTrainer, image_steps, load_model, write_model
from tiny import tree_steps, uneven_steps, with_sets
from torch.distributions import Categorical

TAUGHT = GRPO | {"algorithm.distill_coef": 0.7}


class EpisodeDistiller(PlainDistiller, EpisodeTrainer):
    def distributions(self, teacher, sample):
        pairs = [PlainDistiller.distributions(self, teacher, row) for row in sample["rows"]]
        return [Categorical(logits=torch.cat([each.logits for each in side])) for side in zip(*pairs, strict=True)]


class AddingDistiller(PlainDistiller, AddingTrainer):
    pass


class SeeingDistiller(PlainDistiller, SeeingTrainer):
    load_teacher = staticmethod(lambda path: load_model(path).requires_grad_(False))

    def distributions(self, teacher, sample):
        return [Categorical(logits=self.logits(model, sample)[_mask(sample)]) for model in (self.actor, teacher)]


def test_a_teacher_with_delta_nets_reads_trees_of_episodes(tmp_path, qwen2):
    settings = TAUGHT | layout(cp=2) | {"model.path": qwen2, "teacher.path": tiny(tmp_path, "qwen3_5_text")}
    settings |= {"actor.tokens_per_microbatch": 128}
    assert_trains_like_transformers(tmp_path, tree_steps(), settings, 2, trainer=EpisodeDistiller)


def test_adapters_learn_the_whole_kl_while_the_policy_loss_keeps_to_sets(tmp_path, llama, qwen2):
    settings = TAUGHT | LORA | layout(tp=2) | {"model.path": llama, "teacher.path": qwen2}
    assert_trains_like_transformers(tmp_path, with_sets(uneven_steps(2)), settings, 2, trainer=AddingDistiller)


def test_a_teacher_sees_the_images_with_its_own_tower(tmp_path):
    student, teacher = (write_model(tmp_path / name, name) for name in ("qwen2_5_vl", "qwen2_vl"))
    steps = image_steps(tmp_path / "replay", [[(3, 5), (2, 2)], [(4, 3)], []])
    settings = TAUGHT | {"model.path": student, "teacher.path": teacher}
    assert_trains_like_transformers(tmp_path, steps, settings, trainer=SeeingDistiller)
