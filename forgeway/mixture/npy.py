"""Routes as vLLM sends them, and as the pool stores them: a NumPy file of unsigned integers, (tokens, layers, k).

Every layer has its place, and a dense layer's is filled with zeros.
"""

import io

import numpy as np
from numpy.typing import NDArray

ExpertIds = NDArray[np.uint8 | np.uint16]


def id_type(experts: int) -> type[np.uint8 | np.uint16]:
    return np.uint8 if experts <= 256 else np.uint16


def write_routes(routes: ExpertIds) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, routes, allow_pickle=False)
    return file.getvalue()


def read_routes(npy: bytes) -> ExpertIds:
    """Raises `ValueError` for anything but routes."""
    routes = np.lib.format.read_array(io.BytesIO(npy), allow_pickle=False)
    if routes.ndim != 3 or routes.dtype.kind not in "iu" or 0 in routes.shape[1:]:
        raise ValueError(f"they are {routes.dtype} of the shape {list(routes.shape)}, not integers by token and layer")
    return routes
