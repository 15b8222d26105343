"""Every config key, with its default, its legal values and its line in docs/configuration.md."""

import copy
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

KL_ESTIMATORS = ("k1", "k2", "k3", "abs")
AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")


def key(default: Any, doc: str, **rules: Any) -> Any:
    """`rules` are `choices`, and the bounds `least`, `most`, `above` and `below`."""
    return field(default_factory=lambda: copy.copy(default), metadata={"doc": doc, **rules})


@dataclass
class ModelConfig:
    path: str = key("", "Hub name or folder of a Hugging Face model with safetensors weights. Required.")
    dtype: str = key("auto", "`auto` is bf16 on a GPU and fp32 on a CPU.", choices=("auto", "bf16", "fp32"))
    trust_remote_code: bool = key(False, "Let the model's tokenizer run code that ships with it.")


@dataclass
class DataConfig:
    train_files: list[str] = key([], "Parquet or JSONL files. Required, except for replay.")
    val_files: list[str] = key([], "Files to validate on.")
    prompts_per_step: int = key(1024, "Prompts in one step, over the whole job.", least=1)
    max_prompt_tokens: int = key(512, "Longest prompt, after the chat template.", least=1)
    overlong: str = key("error", "Stop at a longer prompt, or drop and count it.", choices=("error", "drop"))
    shuffle: bool = key(True, "Shuffle the training prompts on every pass, by `trainer.seed`.")
    epochs: int = key(30, "Passes over the data when `trainer.steps` is null.", least=1)
    prompt_key: str = key("prompt", "The column that holds the prompt.")
    chat_template: str | None = key(None, "A Jinja file to use in place of the model's chat template.")
    chat_template_kwargs: dict[str, Any] = key({}, "Variables for the chat template, such as `enable_thinking`.")


@dataclass
class ValidationSampling:
    samples_per_prompt: int = key(1, "Responses to each validation prompt.", least=1)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Nucleus sampling in validation; 1 is off.", above=0, most=1)
    top_k: int = key(-1, "Top-k sampling in validation; -1 is off.", least=-1)


@dataclass
class SGLangConfig:
    python: str | None = key(None, "The interpreter that has SGLang, if it is not the trainer's.")
    args: dict[str, Any] = key({}, "More server flags, such as `{attention_backend: triton}`.")
    timeout_s: float = key(900.0, "How long the server may take to start, or stay unresponsive.", above=0)
    restarts: int = key(3, "How often in one step a failed server is started again before the run stops.", least=0)


@dataclass
class RolloutConfig:
    backend: str = key(
        "auto",
        "`auto` is `replay` if `replay_dir` is set, else `sglang` if `sglang.python` is set or SGLang is installed "
        "beside a GPU, else `embedded`.",
        choices=("auto", "sglang", "embedded", "replay"),
    )
    samples_per_prompt: int = key(1, "Responses to each prompt: GRPO's group size.", least=1)
    max_response_tokens: int = key(512, "Longest response.", least=1)
    temperature: float = key(1.0, "Used for sampling and for the trainer's log-probs alike.", above=0)
    top_p: float = key(1.0, "Nucleus sampling; 1 is off.", above=0, most=1)
    top_k: int = key(-1, "Top-k sampling; -1 is off.", least=-1)
    tp: int = key(1, "GPUs for each SGLang server.", least=1)
    memory_fraction: float = key(0.5, "Share of each GPU for SGLang's weights and KV cache.", above=0, below=1)
    bucket_mib: int = key(2048, "Most weights sent to SGLang at once; a larger tensor travels alone.", least=1)
    embedded_batch: int = key(64, "Sequences that the embedded engine decodes at once.", least=1)
    dump: bool = key(False, "Write each step's samples to `rollouts/step_N.jsonl`.")
    replay_dir: str | None = key(None, "A folder of `step_N.jsonl` files to train on in place of generating.")
    val: ValidationSampling = field(default_factory=ValidationSampling)
    sglang: SGLangConfig = field(default_factory=SGLangConfig)


@dataclass
class RewardConfig:
    function: str | None = key(None, "`file.py:name`. Null picks a built-in scorer by each row's `data_source`.")
    kwargs: dict[str, Any] = key({}, "More keyword arguments for the function or the built-in scorer.")
    timeout_s: float = key(30.0, "Time limit for scoring one response.", above=0)
    workers: int = key(4, "Scoring processes for each rollout engine.", least=1)


@dataclass
class AlgorithmConfig:
    advantage: str = key("grpo", "`gae` adds the critic.", choices=("grpo", "gae"))
    normalize_std: bool = key(True, "GRPO divides by the group's standard deviation.")
    gamma: float = key(1.0, "GAE's discount.", least=0, most=1)
    lam: float = key(1.0, "GAE's lambda.", least=0, most=1)
    loss: str = key("ppo", "The policy loss.", choices=("ppo",))
    aggregation: str = key("token-mean", "How token losses become one number.", choices=AGGREGATIONS)
    clip_low: float = key(0.2, "The ratio is clipped below at 1 minus this.", least=0)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", least=0)
    dual_clip: float = key(3.0, "Cap on the ratio where the advantage is negative.", above=1)
    value_clip: float = key(0.5, "How far a value may move from its old estimate and still get a gradient.", above=0)
    entropy_coef: float = key(0.0, "Weight of the entropy bonus.")
    kl_loss_coef: float = key(0.0, "Weight of the KL to the reference in the loss.", least=0)
    kl_loss_estimator: str = key("k3", "Estimator of that KL.", choices=KL_ESTIMATORS)
    kl_reward_coef: float = key(0.0, "Weight of the KL to the reference in the reward.", least=0)
    kl_reward_estimator: str = key("k1", "Estimator of that KL.", choices=KL_ESTIMATORS)
    kl_target: float | None = key(None, "If set, `kl_reward_coef` adapts to hold the KL per token here.", above=0)
    kl_horizon: int = key(10000, "Samples over which that coefficient changes by up to 20%.", least=1)
    updates_per_step: int = key(1, "Splits the step's groups, in order, into optimizer steps.", least=1)
    epochs: int = key(1, "Passes over each step's samples.", least=1)


@dataclass
class ParallelConfig:
    tp: int = key(1, "Tensor parallelism, with sequence parallelism.", least=1)
    pp: int = key(1, "Pipeline stages.", least=1)
    vpp: int | None = key(None, "Interleaved model chunks on each pipeline stage.", least=2)
    cp: int = key(1, "Context parallelism.", least=1)
    ep: int = key(1, "Expert parallelism: ranks that share out each layer's experts.", least=1)
    etp: int | None = key(None, "Tensor parallelism within each expert; null is `tp`.", least=1)
    first_stage_layers: int | None = key(None, "Layers beside the embedding; null is an even share.", least=0)
    last_stage_layers: int | None = key(None, "Layers beside the head; null is an even share.", least=0)


@dataclass
class RoleConfig:
    """What the actor and the critic share. The reference runs with the actor's settings."""

    lr: float = key(1e-6, "AdamW's peak learning rate.", least=0)
    lr_schedule: str = key("constant", "What follows the warm-up.", choices=("constant", "cosine"))
    lr_warmup_steps: int = key(0, "Steps over which the rate rises linearly to `lr`.", least=0)
    min_lr: float = key(0.0, "Where the cosine ends.", least=0)
    weight_decay: float = key(0.01, "On matrices only, not on norms and biases.", least=0)
    adam_beta1: float = key(0.9, "AdamW's first-moment decay.", least=0, below=1)
    adam_beta2: float = key(0.999, "AdamW's second-moment decay.", least=0, below=1)
    adam_eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    grad_clip: float = key(1.0, "Largest gradient norm; 0 is off.", least=0)
    tokens_per_microbatch: int = key(16384, "Token budget of a micro-batch on each CP rank.", least=1)
    recompute: bool = key(False, "Recompute each layer's activations in the backward pass.")
    share_prompts: bool = key(True, "Compute a group's prompt once for all its responses.")
    layers: str = key(
        "auto",
        "Whose linears and norms to use. `auto` is Transformer Engine where it is installed beside a GPU, else torch.",
        choices=("auto", "te", "torch"),
    )
    transformer_overrides: dict[str, Any] = key({}, "Settings for Megatron's TransformerConfig; see parallelism.md.")


@dataclass
class CriticConfig(RoleConfig):
    path: str | None = key(None, "The critic's starting model; null is `model.path`.")
    lr: float = key(1e-5, "AdamW's peak learning rate.", least=0)


@dataclass
class TrainerConfig:
    steps: int | None = key(None, "Steps to run. Null runs `data.epochs` passes, or every replay file.", least=1)
    output_dir: str = key("outputs/run", "The run's folder.")
    validate_every: int = key(0, "Steps between validations, besides those before and after training.", least=0)
    save_every: int | None = key(50, "Steps between checkpoints; 0 saves only at the end, and null never.", least=0)
    keep_checkpoints: int = key(2, "How many of the latest checkpoints stay on disk.", least=1)
    keep_best: bool = key(True, "Also keep the checkpoint with the best validation reward.")
    save_hf: bool = key(False, "Each save also writes the actor as a Hugging Face model.")
    critic_warmup: int = key(0, "Steps at the start in which only the critic trains.", least=0)
    seed: int = key(0, "Seeds the data order and the sampling.", least=0, below=2**31)
    loggers: list[str] = key(["tensorboard"], "Besides metrics.jsonl.", choices=("tensorboard", "wandb"))
    project: str = key("rlmega", "The wandb project.")


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    actor: RoleConfig = field(default_factory=RoleConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_reference(self) -> bool:
        return self.algorithm.kl_loss_coef > 0 or self.algorithm.kl_reward_coef > 0

    @property
    def replays(self) -> bool:
        return self.rollout.replay_dir is not None

    def trained_roles(self) -> dict[str, RoleConfig]:
        return {"actor": self.actor, "critic": self.critic} if self.has_critic else {"actor": self.actor}


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, the field and the value of every key under a config or one of its sections."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value
