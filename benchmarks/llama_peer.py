"""llama.cpp's logits, through its C interface. The library is built elsewhere."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from ctypes import POINTER, c_float, c_int32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from ggml_peer import log_errors

from bitlane.backends.host import default_threads


class Parameters(ctypes.Structure):
    """Those of a context, as far as they are set here. `rest` has room for the others, or for a model's."""

    _fields_ = [
        ("n_ctx", c_int32),
        ("n_batch", c_int32),
        ("others", c_int32 * 5),
        ("n_threads", c_int32),
        ("n_threads_batch", c_int32),
        ("rest", c_uint64 * 64),
    ]


class Batch(ctypes.Structure):
    _fields_ = [("n_tokens", c_int32), ("arrays", c_void_p * 6)]


def last_logits(folder: Path, path: Path, sequences: Iterable[list[int]], vocabulary: int) -> Iterator[np.ndarray]:
    """After each sequence, from a fresh state. A GPU build puts all the layers there."""
    library = ctypes.CDLL(str(folder / "libllama.so"))

    def call(name: str, *arguments: object, returns: type = c_void_p):
        function = getattr(library, f"llama_{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    call("log_set", log_errors, None)
    call("backend_init")
    with ExitStack() as cleanup:
        model = call("model_load_from_file", bytes(path), call("model_default_params", returns=Parameters))
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        cleanup.callback(call, "model_free", model)
        for tokens in sequences:
            parameters = call("context_default_params", returns=Parameters)
            parameters.n_ctx = parameters.n_batch = len(tokens)
            parameters.n_threads = parameters.n_threads_batch = default_threads()
            context, ids = call("init_from_model", model, parameters), (c_int32 * len(tokens))(*tokens)
            cleanup.callback(call, "free", context)
            batch = call("batch_get_one", ids, len(ids), returns=Batch)
            if not context or call("decode", context, batch, returns=c_int32):
                raise SystemExit(f"llama.cpp cannot read {len(tokens)} tokens with {path}")
            logits = call("get_logits_ith", context, -1, returns=POINTER(c_float))
            yield np.ctypeslib.as_array(logits, (vocabulary,)).copy()
