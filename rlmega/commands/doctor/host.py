"""The checks that need no library to work: versions, the environment and the machine's limits."""

import importlib.util
import os
import platform
import resource
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rlmega.commands.doctor.finding import Finding
from rlmega.support.release import VERSION
from rlmega.support.versions import libraries

SHARED_MEMORY = Path("/dev/shm")
INFINIBAND = Path("/sys/class/infiniband")
_GIB = 2**30


def versions() -> Iterator[Finding]:
    yield Finding("ok", "rlmega", f"{VERSION}, on Python {platform.python_version()} at {sys.executable}")
    for library in libraries():
        version = library.version()
        wanted = f"needs {library.requirement.specifier}"
        if version is None and library.optional:
            yield Finding("ok", library.name, "not installed; optional")
        elif version == "":
            yield Finding("warning", library.name, f"has no version on record; {wanted}", library.fix())
        elif library.accepts(version):
            yield Finding("ok", library.name, f"{version}; {wanted}")
        else:
            text = f"{version or 'not installed'}; {wanted}"
            yield Finding("warning" if library.optional else "problem", library.name, text, library.fix())


def apex() -> Iterator[Finding]:
    spec = importlib.util.find_spec("apex")
    if not spec:
        yield Finding("ok", "apex", "not installed; optional")
    elif any(Path(folder, "optimizers").is_dir() for folder in spec.submodule_search_locations or ()):
        yield Finding("ok", "apex", "NVIDIA's")
    elif spec.origin:  # else it is a folder of that name, such as a clone in the working folder
        text = f"{spec.origin} is not NVIDIA's: the apex on PyPI is a web toolkit, which Megatron will try to import"
        yield Finding("warning", "apex", text, f"{shlex.quote(sys.executable)} -m pip uninstall apex")


def driver_gpus() -> int:
    """The GPUs that the driver has, whatever torch makes of them."""
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout.count(
            "UUID: GPU"
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0


def compilers() -> Iterator[Finding]:
    """SGLang builds kernels when it first starts on a GPU, and its import does not show whether it can."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for topic, names, fix in (
        ("nvcc", places, "Install the toolkit for torch's CUDA version, and point CUDA_HOME at it."),
        ("C++ compiler", [os.environ.get("CXX") or "c++"], "Install g++, or name a compiler in CXX."),
    ):
        found = next(filter(None, map(shutil.which, names)), None)
        if found:
            yield Finding("ok", topic, found)
        else:
            yield Finding("warning", topic, f"there is no {' or '.join(names)}; SGLang compiles kernels with it", fix)


def environment(gpus: int) -> Iterator[Finding]:
    names = [name for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF") if os.environ.get(name)]
    settings = ", ".join(f"{name}={os.environ[name]}" for name in names)
    yield Finding("ok", "allocator", f"{settings} in the trainer; SGLang does not inherit it" if names else "default")
    for name, effect in (
        ("CUDA_LAUNCH_BLOCKING", "makes the host wait for every kernel"),
        ("TRITON_INTERPRET", "runs Triton's kernels in Python"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "makes every allocation a call to the driver"),
    ):
        if gpus and os.environ.get(name, "0") not in ("", "0"):
            yield Finding("warning", "environment", f"{name} {effect}", f"unset {name}")


def limits(gpus: int, connections: int, shared_bytes: int) -> Iterator[Finding]:
    """`connections` and `shared_bytes` are what the rollout engine may take."""
    if SHARED_MEMORY.is_dir():
        # NCCL's buffers grow with the GPUs that talk, and outgrow the 64 MiB that Docker gives.
        free = shutil.disk_usage(SHARED_MEMORY).free
        wanted = _GIB if gpus > 1 else 0
        text = f"{free / _GIB:.2f} GiB free"
        fix = "Give the container --shm-size=16g or --ipc=host; in Kubernetes, mount a Memory emptyDir at /dev/shm."
        if free < wanted:
            yield Finding("problem", "/dev/shm", f"{text}; NCCL between GPUs should have 1 GiB", fix)
        elif free < shared_bytes:
            text += f"; a bucket of weights for SGLang takes up to {shared_bytes / _GIB:.2f} GiB"
            yield Finding("warning", "/dev/shm", text, f"{fix} Or lower rollout.bucket_mib.")
        else:
            yield Finding("ok", "/dev/shm", text)

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    needed = connections + 256  # a run raises the soft limit
    if connections and files != resource.RLIM_INFINITY and files < needed:
        text = f"at most {files}; the requests in flight to SGLang take up to {needed}"
        yield Finding("problem", "open files", text, "Raise `ulimit -Hn`, as with Docker's --ulimit nofile=65536.")
    else:
        yield Finding("ok", "open files", "no limit" if files == resource.RLIM_INFINITY else f"at most {files}")

    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked == resource.RLIM_INFINITY:
        yield Finding("ok", "locked memory", "no limit")
    elif gpus and any(INFINIBAND.glob("*")):
        text = f"at most {locked // 1024} KiB; NCCL over InfiniBand fails to register its buffers"
        fix = "For several nodes: `ulimit -l unlimited`, or Docker's --ulimit memlock=-1."
        yield Finding("warning", "locked memory", text, fix)
    else:
        yield Finding("ok", "locked memory", f"at most {locked // 1024} KiB, which matters only with InfiniBand")
