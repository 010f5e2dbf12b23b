"""Noticing a GPU that was asked for and cannot be used. Private.

Invariant: a process that was given a GPU never falls back to the CPU, where it would seem to work, but far too slowly.
"""

import os

from ..errors import ForgewayError

_NO_GPU = ("", "-1", "NoDevFiles")  # Slurm sets the last one in a job without GPUs


def check_no_gpu_is_named(cuda_build: str | None) -> None:
    """For a process in which torch finds no GPU. `cuda_build` is `torch.version.cuda`."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    if named in _NO_GPU:
        return
    if cuda_build is None:
        cause = "this torch was built without CUDA; install a CUDA build"
    else:
        cause = (
            f"torch's CUDA {cuda_build} cannot use it. Check that `nvidia-smi` lists that GPU. If it reports an "
            "older CUDA, update the driver or install torch for that CUDA (with Compose, set TORCH_BACKEND)"
        )
    raise ForgewayError(
        f"CUDA_VISIBLE_DEVICES names the GPU {named!r}, but {cause}. To run on the CPU, set that variable to nothing"
    )
