"""Whether a process computes on a GPU. Private.

Invariant: a process that was given a GPU never falls back to the CPU, where it would seem to work, but far too slowly.
"""

import os

import torch

from ..errors import ForgewayError

_NO_GPU = ("", "-1", "NoDevFiles")  # Slurm sets the last one in a job without GPUs


def uses_cuda() -> bool:
    if torch.cuda.is_available():
        return True
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    if named in _NO_GPU:
        return False
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    else:
        cause = (
            f"torch's CUDA {torch.version.cuda} cannot use it. Check that `nvidia-smi` lists that GPU. If it reports an "
            "older CUDA, update the driver or install torch for that CUDA (with Compose, set TORCH_BACKEND)"
        )
    raise ForgewayError(
        f"CUDA_VISIBLE_DEVICES names the GPU {named!r}, but {cause}. To run on the CPU, set that variable to nothing"
    )
