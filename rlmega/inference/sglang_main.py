"""The SGLang server's entry point. It runs under the server's own interpreter, so it imports nothing of rlmega.

The key and the flags come as one JSON line on stdin, and so stay out of the process list. The pipe then stays open for
as long as the trainer lives, however it dies, and its closing ends the server's whole process group.

The server's child processes run this file's top level too, so the patches below reach its schedulers.
"""

import gc
import hmac
import importlib.util
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any


def neighbour(name: str) -> Any:
    """A file beside this one, as a module."""
    spec = importlib.util.spec_from_file_location(f"rlmega_{name}", Path(__file__).with_name(f"{name}.py"))
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def resume_collections() -> None:
    """Once SGLang is imported. They would take a fifth of that time, and find next to nothing."""
    gc.freeze()
    gc.enable()


def end_with_trainer() -> None:
    """A process and not a thread, so that it works when the server is frozen."""
    group = os.getpid()
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.read(0, 1)
        finally:
            os.killpg(group, signal.SIGKILL)


def require_key(key: str) -> None:
    """On every request. SGLang's own check lets /health_generate and websockets through, and logs the key."""
    wanted = f"Bearer {key}".encode()

    def guard(app: Any) -> Any:
        async def admit(scope: dict[str, Any], receive: Any, send: Any) -> None:
            given = dict(scope.get("headers", ())).get(b"authorization", b"")
            if scope["type"] == "lifespan" or hmac.compare_digest(given, wanted):
                await app(scope, receive, send)
            elif scope["type"] == "http":
                await send({"type": "http.response.start", "status": 401, "headers": []})
                await send({"type": "http.response.body"})
            else:
                await send({"type": "websocket.close"})

        return admit

    importlib.import_module("sglang.srt.entrypoints.http_server").app.add_middleware(guard)


def keep_files_in(scratch: str) -> None:
    """A killed SGLang leaves its sockets and its shared memory behind, under names that do not say whose they are.
    A segment or a semaphore cannot lie in a folder, so it takes the folder's name."""
    process: Any = multiprocessing.current_process()
    process._config["semprefix"] = f"/{os.path.basename(scratch)}.mp"
    segments: Any = importlib.import_module("sglang.srt.utils.stale_shm_cleanup")
    segments._SGL_SHM_PREFIX = f"{os.path.basename(scratch)}.sgl"
    loads: Any = importlib.import_module("sglang.srt.managers.load_snapshot")
    loads.shm_path_for = lambda _: f"{scratch}/loads"
    ports = importlib.import_module("sglang.srt.server_args").PortArgs
    name_sockets = ports.init_new

    def name_sockets_in_scratch(*arguments: Any, **options: Any) -> Any:
        usual = tempfile.tempdir  # which is also where compiled kernels are kept for the next start
        tempfile.tempdir = scratch
        try:
            return name_sockets(*arguments, **options)
        finally:
            tempfile.tempdir = usual

    ports.init_new = staticmethod(name_sockets_in_scratch)


def override_within_configs() -> None:
    """SGLang's overrides would put a dict in the place of a text_config, and cannot remove a key."""
    base: Any = importlib.import_module("transformers").PreTrainedConfig

    def update(config: Any, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if isinstance(value, dict) and isinstance(getattr(config, name, None), base):
                update(getattr(config, name), value)
            elif value is None and name == "quantization_config":
                vars(config).pop(name, None)
            else:
                setattr(config, name, value)

    base.update = update


def finish_work_before_releasing() -> None:
    """SGLang queues copies of the model's buffers and unmaps the weights at once. On a busy GPU the copies then read
    memory that has gone, and the server dies of an illegal address."""
    import torch

    saver = importlib.import_module("torch_memory_saver").torch_memory_saver
    pause = saver.pause

    def wait_and_pause(*arguments: Any, **options: Any) -> None:
        torch.cuda.synchronize()
        pause(*arguments, **options)

    saver.pause = wait_and_pause


def keep_fp8_weights_loadable() -> None:
    """Once it has started, SGLang swaps FP8 matrices for transposed ones that no longer know how to load a shard."""
    fp8: Any = importlib.import_module("sglang.srt.layers.quantization.w8a8_fp8")
    multiply = fp8.W8A8Fp8LinearMethod.apply

    def multiply_transposed(self: Any, layer: Any, *more: Any, **options: Any) -> Any:
        view = types.SimpleNamespace(weight=layer.weight.data.t(), weight_scale=layer.weight_scale.data)
        return multiply(self, view, *more, **options)

    fp8.W8A8Fp8LinearMethod.apply = multiply_transposed
    for method in (fp8.W8A8Fp8LinearMethod, fp8.W8A8FP8MoEMethod):
        method.process_weights_after_loading = lambda self, layer: None


def refresh_copies_of_routers() -> None:
    """GLM's router keeps the fp32 copy of its weight that it made in its first pass. CUDA graphs hold its address."""
    import torch

    runner = importlib.import_module("sglang.srt.model_executor.model_runner").ModelRunner
    update = runner.update_weights_from_tensor

    def update_and_refresh(self: Any, *arguments: Any, **options: Any) -> Any:
        result = update(self, *arguments, **options)
        with torch.inference_mode():
            for module in self.model.modules():
                if getattr(module, "_weight_fp32", None) is not None:
                    module._weight_fp32.copy_(module.weight)
        return result

    runner.update_weights_from_tensor = update_and_refresh


def match_latent_norms() -> None:
    """Latent attention's two norms take rms_norm_eps in SGLang, and 1e-6 in transformers and the trainer."""
    runner = importlib.import_module("sglang.srt.model_executor.model_runner").ModelRunner
    load = runner.load_model

    def load_and_match(self: Any) -> None:
        load(self)
        for name, module in self.model.named_modules():
            if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                module.variance_epsilon = 1e-6

    runner.load_model = load_and_match


def measure_memory_after_the_trainer() -> None:
    """SGLang reads the free memory before it allocates any, and sizes its cache by that. The trainer loads its models
    meanwhile, and makes the gate file once they have left the GPU."""
    import torch

    measure = torch.cuda.mem_get_info

    def wait_and_measure(*arguments: Any, **options: Any) -> tuple[int, int]:
        while not os.path.exists(os.environ["RLMEGA_GATE"]):
            time.sleep(0.05)
        return measure(*arguments, **options)

    torch.cuda.mem_get_info = wait_and_measure


# SGLang's debugging tools import Megatron if they can, and that import switches the memory saver to a mode that cannot
# release CUDA graphs.
sys.modules["megatron"] = None  # type: ignore[assignment]

if __name__ == "__main__":
    gc.disable()
    request = json.loads(sys.stdin.readline())
    sys.argv[1:] = request["arguments"]
    end_with_trainer()
    override_within_configs()
    require_key(request["key"])
    keep_files_in(os.environ["RLMEGA_SCRATCH"])
    neighbour("sglang_versions").patch_front_end()
    resume_collections()
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__mp_main__":
    gc.disable()
    measure_memory_after_the_trainer()
    override_within_configs()
    if importlib.util.find_spec("torch_memory_saver"):
        finish_work_before_releasing()
    if "RLMEGA_SCRATCH" in os.environ:
        keep_files_in(os.environ["RLMEGA_SCRATCH"])
    refresh_copies_of_routers()
    match_latent_norms()
    neighbour("sglang_versions").patch_scheduler()
    neighbour("sglang_decode").patch_results()
    if "SGLANG_USE_CPU_ENGINE" not in os.environ:
        neighbour("sglang_sampler").patch_sampler()
        keep_fp8_weights_loadable()
    if "RLMEGA_LARGEST_SET" in os.environ:
        neighbour("sglang_sets").patch_sampler(
            int(os.environ["RLMEGA_LARGEST_SET"]), neighbour("nucleus").draw_from_set
        )
    if "RLMEGA_ROUTES_DTYPE" in os.environ:
        neighbour("sglang_routes").patch_routes(os.environ["RLMEGA_ROUTES_DTYPE"])
    if "RLMEGA_ADAPTERS" in os.environ:
        neighbour("sglang_lora").patch_adapters(**json.loads(os.environ["RLMEGA_ADAPTERS"]))
    resume_collections()
