"""The one place that builds Megatron's GPTModel. It returns hidden states; a head then runs on the targets alone."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from rlmega.batch.outputs import Outputs
from rlmega.config.overrides import megatron_settings
from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.kernels.rows import repeat_rows
from rlmega.megatron.head import PolicyHead, SpanLoss, Targets
from rlmega.megatron.patches import bias, wgrad
from rlmega.megatron.spec import architecture, block_spec, transformer_impl
from rlmega.megatron.tower import build_tower
from rlmega.models.families import Family


def transformer_config(
    family: Family, parallel: ParallelConfig, role: RoleConfig, dtype: torch.dtype
) -> TransformerConfig:
    bias.install()
    wgrad.install()
    return TransformerConfig(
        **architecture(family, parallel),
        **megatron_settings(role, parallel, family.divisible()),
        transformer_impl=transformer_impl("torch" if role.lora.rank else role.layers),
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        # Megatron's default is 0.1. Any dropout makes the first update's ratio differ from 1.
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        # Real weights are loaded over these. Skipping initialisation would also skip marking a weight as TP-sharded.
        init_method=torch.nn.init.zeros_,
        output_layer_init_method=torch.nn.init.zeros_,
        tensor_model_parallel_size=parallel.tp,
        context_parallel_size=parallel.cp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp,
        variable_seq_lengths=True,
        gradient_accumulation_fusion=True,
        cuda_graph_scope=[],  # the default warns that it is deprecated
        moe_token_dispatcher_type="alltoall",  # variable_seq_lengths refuses the default, even for a dense model
        batch_p2p_comm=False,
        overlap_p2p_comm=parallel.vpp is not None,
        calculate_per_token_loss=True,  # gradients are summed, never averaged: the loss has its own denominators
    )


class ValueHead(torch.nn.Module):
    """The same on every TP rank. It starts at zero, so a new critic is the same under every layout."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        options: dict[str, Any] = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.weight = torch.nn.Parameter(torch.zeros(1, config.hidden_size, **options))
        self.bias = torch.nn.Parameter(torch.zeros(1, **options))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight.float(), self.bias.float())[:, 0]


class Chunk(GPTModel):
    """One pipeline stage of a model, or one of a stage's interleaved chunks."""

    def __init__(self, config: TransformerConfig, family: Family, critic: bool, vp_stage: int | None) -> None:
        # Equal shards that start on a multiple of 128 rows; the kernel leaves the padding out.
        multiple = 128 * config.tensor_model_parallel_size
        super().__init__(
            config,
            block_spec(config, family, vp_stage),
            vocab_size=-(-family.hf.vocab_size // multiple) * multiple,
            max_sequence_length=family.hf.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=family.hf.tie_word_embeddings and not critic,
            position_embedding_type="none",  # our attention applies RoPE
            vp_stage=vp_stage,
        )
        self.true_vocab_size = family.hf.vocab_size
        if self.pre_process and family.embedding_scale != 1:
            scale = float(torch.tensor(family.embedding_scale, dtype=config.params_dtype))  # as transformers rounds
            self.embedding.register_forward_hook(lambda _module, _ids, embedded: embedded * scale)
        self.adapters: torch.nn.Module | None = None  # LoRA's, which freeze the rest
        self.visual = build_tower(family.tower, config) if family.tower and self.pre_process else None
        if critic and self.post_process:
            self.output_layer = ValueHead(config)
        self.to(torch.cuda.current_device())  # Megatron leaves a shared expert's gate on the host
        self.register_load_state_dict_pre_hook(_keep_extra_state)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Tensors only, with the same keys under every layout and layer spec. Only vocabulary padding may differ.

        With adapters, only what trains.
        """
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self.post_process and isinstance(self.output_layer, ValueHead):
            for name in ("weight", "bias"):  # or a policy's first vocabulary row would load as a value head
                state[f"{prefix}output_layer.{name}"].allow_shape_mismatch = False
        state = {name: shard for name, shard in state.items() if not name.endswith("_extra_state")}
        return {name: shard for name, shard in state.items() if self.adapters is None or shard.data.requires_grad}

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states

    def head(self, hidden: Tensor, targets: Targets, temperature: float) -> Outputs:
        """The outputs at the targets, the same on every TP rank."""
        if isinstance(self.output_layer, ValueHead):
            return Outputs({"values": self.output_layer(self.at_targets(hidden, targets.rows))})
        return self._policy_head(hidden, targets, temperature).outputs()

    def head_and_loss(
        self, hidden: Tensor, targets: Targets, temperature: float, loss: SpanLoss
    ) -> tuple[Outputs, Tensor]:
        """What `head` gives, and a scalar to call backward on, unscaled."""
        if isinstance(self.output_layer, ValueHead):
            outputs = self.head(hidden, targets, temperature)
            total = loss(outputs, slice(None))
            assert total is not None
            return Outputs({"values": outputs.values.detach()}), total
        return self._policy_head(hidden, targets, temperature).outputs_and_loss(loss)

    def _policy_head(self, hidden: Tensor, targets: Targets, temperature: float) -> PolicyHead:
        hidden = self.at_targets(hidden, targets.rows)
        return PolicyHead(hidden, self.head_weight(), targets, temperature, self.pg_collection.tp, self.true_vocab_size)

    def at_targets(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """[targets, H], the same on every TP rank."""
        if self.config.sequence_parallel:  # either head returns the whole gradient on every rank, so none is summed
            group = self.pg_collection.tp
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False, group=group)
        return repeat_rows(hidden[:, 0], rows)

    def head_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight


def _keep_extra_state(chunk: Chunk, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Transformer Engine keeps FP8 scales there. We use none and save none, but a strict load asks for them."""
    for name, value in chunk.state_dict(prefix=prefix).items():
        if name.endswith("_extra_state"):
            state.setdefault(name, value)


def build_chunks(config: TransformerConfig, family: Family, critic: bool) -> list[Chunk]:
    """This rank's chunks, with weights not yet set."""
    interleaved = config.virtual_pipeline_model_parallel_size
    return [Chunk(config, family, critic, stage) for stage in (range(interleaved) if interleaved else [None])]
