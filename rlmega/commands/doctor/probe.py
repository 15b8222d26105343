"""Asks a run's own code what it would choose here, and tries each choice on a few numbers.

It is a program, since a broken library can take its process down. It reads a pickled config, and writes a JSON line
for each finding and before each check.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rlmega.commands.doctor.finding import Finding
from rlmega.commands.doctor.host import compilers, driver_gpus
from rlmega.errors import InputError, first_line
from rlmega.inference.engine import MOST_REQUESTS
from rlmega.inference.sglang_server import ALLOCATOR_SETTINGS, check_installed, interpreter
from rlmega.support.versions import libraries

if TYPE_CHECKING:
    from rlmega.config import Config

_GIB = 2**30
_TRITON_FIX = "Triton compiles at run time: it needs gcc, Python's headers and a writable TRITON_CACHE_DIR."
_IMPORT_SGLANG = """
import sys
sys.modules["megatron"] = None
import sglang.srt.entrypoints.http_server
if sys.argv[1] == "cuda":
    import torch_memory_saver
print(sglang.__version__)
"""
_OPEN_BUCKET = """
import base64, pickle, sys
print(int(pickle.loads(base64.b64decode(sys.stdin.read()))["flattened_tensor"][:4].sum()))
"""


class Probe:
    def __init__(self, config: "Config", say: Callable[..., None]) -> None:
        self._config = config
        self._say = say
        self._backend = ""

    def run(self, trainer: str) -> None:
        fixes = {
            library.name: library.fix().replace(" install ", " install --force-reinstall ") for library in libraries()
        }
        if not self._attempt("torch", self._torch, fixes["torch"]):
            return
        self._attempt("log-probs", self._logprobs, _TRITON_FIX if self._on_gpu else fixes["torch"])
        self._attempt("attention", self._attention, "In bf16 it needs an Ampere GPU or later. Try model.dtype=fp32.")
        self._attempt("RoPE, SwiGLU", self._pointwise, _TRITON_FIX if self._on_gpu else fixes["torch"])
        rebuild = "Uninstall Transformer Engine or apex, or build it for this torch. Neither is needed."
        if self._attempt(
            "trainer", self._trainer, f"Mend the library that the error names. For Megatron: {fixes['megatron-core']}"
        ):
            self._attempt("layers", self._layers, rebuild)
            self._attempt("optimizer", self._optimizer, rebuild)
        sglang = "Install '.[sglang]' in a fresh environment, or set rollout.backend=embedded."
        if trainer == "ppo" and self._attempt("rollouts", self._rollouts, sglang) and self._backend == "sglang":
            ipc = (
                "Unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF: cudaMallocAsync cannot share memory, and "
                "expandable segments need pidfd_getfd (Docker: --cap-add SYS_PTRACE). /dev/shm must be writable."
            )
            self._attempt("weight sync", self._weight_sync, ipc)

    def _attempt(self, topic: str, check: Callable[[], Iterator[Finding]], fix: str) -> bool:
        self._say(trying=[topic, fix])
        try:
            for finding in check():
                self._say(finding=finding)
            return True
        except InputError as error:  # which names its own fix
            self._say(finding=Finding("problem", topic, str(error)))
        except Exception as error:
            self._say(finding=Finding("problem", topic, f"{type(error).__name__}: {first_line(error)}", fix))
        return False

    def _torch(self) -> Iterator[Finding]:
        import torch

        from rlmega.distributed.launch import Placement
        from rlmega.distributed.world import pick_device, pick_dtype

        self._device = pick_device(Placement())
        self._on_gpu = self._device.type == "cuda"
        self._dtype = pick_dtype(self._config.model.dtype, self._device)
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs alone"
        self._say(gpus=torch.cuda.device_count() if self._on_gpu else 0)
        count = 0 if self._on_gpu else driver_gpus()
        if self._on_gpu:
            nccl = ".".join(map(str, torch.cuda.nccl.version()))
            yield Finding("ok", "device", f"{torch.cuda.device_count()} GPU(s); torch for {build}, NCCL {nccl}")
        elif count and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            fix = "Check CUDA_VISIBLE_DEVICES, and install a torch for a CUDA no newer than nvidia-smi shows."
            yield Finding("problem", "device", f"the driver has {count} GPU(s), and torch for {build} sees none", fix)
        else:
            yield Finding("ok", "device", f"no GPU, so runs use the CPU; torch for {build}")
        for index in range(torch.cuda.device_count() if self._on_gpu else 0):
            card = torch.cuda.get_device_properties(index)
            (free, total) = torch.cuda.mem_get_info(index)
            text = f"{card.name}, sm{card.major}{card.minor}, {free / _GIB:.0f} of {total / _GIB:.0f} GiB free"
            if total - free > 2 * _GIB:  # more than a CUDA context
                yield Finding("warning", f"GPU {index}", text, "See nvidia-smi: a run expects the GPU to itself.")
            else:
                yield Finding("ok", f"GPU {index}", text)

    def _random(self, *shape: int) -> Any:
        import torch

        numbers = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return numbers.to(self._device, self._dtype).requires_grad_()

    def _logprobs(self) -> Iterator[Finding]:
        import torch

        from rlmega.kernels import logprobs

        hidden = self._random(8, 64)
        weight = self._random(100, 64)
        labels = torch.arange(8, device=self._device)
        found = logprobs.linear_logprobs(hidden, weight, labels)[0]
        found.sum().backward()
        _agree(found, (hidden.double() @ weight.double().T).log_softmax(-1)[labels, labels])
        name = logprobs.choose_backend("auto", hidden).__name__.rpartition("_")[2]
        yield Finding("ok", "log-probs", f"{name}, in {str(self._dtype).removeprefix('torch.')}")

    def _attention(self) -> Iterator[Finding]:
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode

        from rlmega.kernels.attention import Runs, packed_attention

        called: list[str] = []

        class Listener(TorchDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                called.append(func.name())
                return func(*args, **(kwargs or {}))

        heads = self._random(16, 2, 64).detach()
        with Listener():
            found = packed_attention(heads, heads, heads, Runs.on(self._device, [16], [16], None))
        exact = heads.double().cpu().transpose(0, 1)
        _agree(
            found, torch.nn.functional.scaled_dot_product_attention(exact, exact, exact, is_causal=True).transpose(0, 1)
        )
        yield Finding("ok", "attention", next((name for name in called if "att" in name), "plain torch"))

    def _pointwise(self) -> Iterator[Finding]:
        import torch

        from rlmega.kernels.pointwise import rotate, swiglu

        both = self._random(4, 128)
        heads = self._random(4, 2, 64)
        zeros = torch.zeros(4, 32, device=self._device)
        _agree(swiglu(both), torch.nn.functional.silu(both[:, :64].double()) * both[:, 64:])
        _agree(rotate(heads, zeros + 1, zeros), heads)
        yield Finding("ok", "RoPE, SwiGLU", "triton" if "rlmega.kernels.pointwise_triton" in sys.modules else "torch")

    def _trainer(self) -> Iterator[Finding]:
        import rlmega.trainer.job  # noqa: F401

        yield Finding("ok", "trainer", "Megatron, mbridge and transformers import")

    def _layers(self) -> Iterator[Finding]:
        import importlib.util

        from rlmega.megatron.patches import cpu
        from rlmega.megatron.spec import transformer_impl

        if not self._on_gpu:
            cpu.install()
        if transformer_impl(self._config.actor.layers) != "local":
            version = sys.modules["transformer_engine"].__version__
            yield Finding("ok", "layers", f"Transformer Engine {version}")
        elif self._on_gpu and self._config.actor.layers == "auto" and importlib.util.find_spec("transformer_engine"):
            text = "torch, since Transformer Engine does not import"
            fix = "Build it for this torch, or uninstall it."
            yield Finding("warning", "layers", text, fix)
        else:
            yield Finding("ok", "layers", "torch")

    def _optimizer(self) -> Iterator[Finding]:
        import torch
        from megatron.core.optimizer import Adam

        weight = torch.nn.Parameter(torch.ones(4, device=self._device))
        weight.grad = torch.ones_like(weight)
        Adam([weight], lr=0.5, weight_decay=0).step()  # an apex without its CUDA parts fails only here
        _agree(weight, torch.full([4], 0.5))
        yield Finding("ok", "optimizer", f"{Adam.__module__.partition('.')[0]}'s {Adam.__name__}")

    def _rollouts(self) -> Iterator[Finding]:
        from rlmega.trainer.preflight import pick_backend

        rollout = self._config.rollout
        self._backend = "replay" if self._config.replays else pick_backend(self._config)
        declared = [library for library in libraries() if library.name == "sglang"]
        fix = "".join(library.fix() for library in declared)
        if self._backend == "embedded" and self._on_gpu and rollout.backend == "auto":
            yield Finding("warning", "rollouts", "embedded, which is slow, since SGLang is not installed", fix)
        elif self._backend != "sglang":
            yield Finding("ok", "rollouts", self._backend)
        else:
            self._say(connections=MOST_REQUESTS, shared_bytes=0 if self._on_gpu else rollout.bucket_mib * 2**20)
            check_installed(rollout.sglang)
            if self._on_gpu:
                yield from compilers()
            version = self._as_server(_IMPORT_SGLANG, self._device.type)
            unmet = [library for library in declared if not library.accepts(version)]
            for library in unmet:
                text = f"SGLang {version}; needs {library.requirement.specifier}"
                yield Finding("problem", "rollouts", text, library.fix(self._server_python))
            if not unmet:
                yield Finding("ok", "rollouts", f"SGLang {version}")

    def _weight_sync(self) -> Iterator[Finding]:
        import torch

        from rlmega.inference.buckets import share

        _flat, handle = share([("probe", torch.tensor([1, 2, 3, 4], dtype=torch.uint8, device=self._device))], 0)
        if self._as_server(_OPEN_BUCKET, given=handle) != "10":
            raise RuntimeError("another process read other numbers than were sent")
        yield Finding(
            "ok", "weight sync", f"another process read a bucket by {'CUDA IPC' if self._on_gpu else 'shared memory'}"
        )

    @property
    def _server_python(self) -> str:
        return str(interpreter(self._config.rollout.sglang))

    def _as_server(self, code: str, *arguments: str, given: str = "") -> str:
        """The last line that the code prints under SGLang's interpreter."""
        environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR_SETTINGS}
        environment |= {"SGLANG_HOST_IP": "127.0.0.1"} | ({} if self._on_gpu else {"SGLANG_USE_CPU_ENGINE": "1"})
        command = [self._server_python, "-P", "-c", code, *arguments]
        result = subprocess.run(command, input=given, env=environment, capture_output=True, text=True)
        lines = (result.stderr if result.returncode else result.stdout).strip().splitlines()
        if result.returncode:
            errors = [line for line in lines if "Error" in line.partition(" ")[0]] or lines
            raise RuntimeError(errors[-1] if errors else f"{self._server_python} exited with {result.returncode}")
        return lines[-1]


def _agree(found: Any, exact: Any) -> None:
    """Loosely: this looks for a kernel that is broken, and bf16 keeps three digits."""
    error = (found.detach().double().cpu() - exact.detach().double().cpu()).abs().max()
    if not error <= 0.02 * exact.detach().abs().max().item():
        raise ArithmeticError(f"its result is off by {error:.2g}")


def main() -> None:
    config = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # what libraries print

        def say(**message: Any) -> None:
            print(json.dumps(message), file=output, flush=True)

        Probe(config, say).run(sys.argv[1])
        say(done=True)


if __name__ == "__main__":
    main()
