"""Lazy compilation of Numba kernels, with an on-disk cache.

Numba invalidates a cached kernel only when the kernel's own file changes, so define `jit_inline` functions in the file
of the kernels that call them.
"""

import pkgutil
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_type_hints

import numba
import numpy as np
from numpy.typing import NDArray

from limner.common.i18n import Message
from limner.common.progress import track_progress, warn_once
from limner.errors import ConfigurationError

P = ParamSpec("P")
R = TypeVar("R")

# The annotations of a kernel define its only signature. Inputs are declared read-only, which writable arrays also
# satisfy, so a memory-mapped model triggers no recompilation. Index arrays are unsigned, which removes Numba's
# negative-index check from every access.
Int64Array = Annotated[NDArray[np.int64], "int64", "in"]
UInt32Array = Annotated[NDArray[np.uint32], "uint32", "in"]
Float32Array = Annotated[NDArray[np.float32], "float32", "in"]
Float64Array = Annotated[NDArray[np.float64], "float64", "in"]
UInt8Array = Annotated[NDArray[np.uint8], "uint8", "in"]
Int64Output = Annotated[NDArray[np.int64], "int64", "out"]
UInt32Output = Annotated[NDArray[np.uint32], "uint32", "out"]
Float32Output = Annotated[NDArray[np.float32], "float32", "out"]
Float64Output = Annotated[NDArray[np.float64], "float64", "out"]
UInt8Output = Annotated[NDArray[np.uint8], "uint8", "out"]

# The Numba dispatcher of each kernel, or None until it is loaded.
_dispatchers: dict[Callable[..., Any], Callable[..., Any] | None] = {}
_fastmath_functions: set[Callable[..., Any]] = set()
_compilation_lock = threading.Lock()


def jit_kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Declare `function` as a kernel: single-threaded, releasing the GIL, and loaded or compiled on its first call."""
    _dispatchers[function] = None

    @wraps(function)
    def call_kernel(*args: P.args, **kwargs: P.kwargs) -> R:
        dispatcher = _dispatchers[function] or _load_kernel(function)
        return cast("R", dispatcher(*args, **kwargs))

    return call_kernel


def jit_inline(function: Callable[P, R]) -> Callable[P, R]:
    """Declare `function` as inlined into kernels. It must not allocate, because reference counting is disabled."""
    dispatcher = numba.njit(
        function,
        error_model="numpy",
        fastmath=function in _fastmath_functions,
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
    )
    return cast("Callable[P, R]", dispatcher)


def allow_fastmath(function: Callable[P, R]) -> Callable[P, R]:
    """Allow the compiler to reorder the floating-point sums of `function` for SIMD. The order is fixed at compile time.

    Apply it below `jit_kernel` or `jit_inline`.
    """
    _fastmath_functions.add(function)
    return function


def load_kernels() -> None:
    """Load or compile every kernel, so that later timings exclude that cost."""
    for function in _list_unloaded_kernels():
        _load_kernel(function)


def _load_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the dispatcher of a kernel. On a cache miss, compile all kernels, so that no later run has to."""
    if numba.config.DISABLE_JIT:
        raise ConfigurationError(
            Message("NUMBA_DISABLE_JIT is set, but Limner's kernels run only when they are compiled."),
            hint=Message("Unset that environment variable."),
        )
    with _compilation_lock:
        if _dispatchers[function] is None:
            was_compiled = _create_dispatcher(function)
            if was_compiled:
                for other_function in track_progress(
                    _list_unloaded_kernels(), Message("Compiling kernels"), len(_dispatchers)
                ):
                    _create_dispatcher(other_function)
    return cast("Callable[..., Any]", _dispatchers[function])


def _list_unloaded_kernels() -> list[Callable[..., Any]]:
    """Import every module of this package, and return the kernels that have no dispatcher yet."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        import_module(module.name)
    return [function for function, dispatcher in _dispatchers.items() if not dispatcher]


def _create_dispatcher(function: Callable[..., Any]) -> bool:
    """Load a kernel from the cache or compile it. Return True if it was compiled."""
    annotations = get_type_hints(function, include_extras=True)
    signature = tuple(_to_numba_type(annotation) for name, annotation in annotations.items() if name != "return")
    dispatcher = numba.njit(
        function,
        fastmath=function in _fastmath_functions,
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        _nrt=False,
    )
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        cached_overload = None
        compilation_notice = Message(
            "Compiling Limner's kernels. Neither the installation directory nor the user cache directory is writable. "
            "Set NUMBA_CACHE_DIR to a writable directory to avoid compiling on every run."
        )
    else:
        cached_overload = _load_cached_overload(dispatcher, signature)
        compilation_notice = Message("Compiling Limner's kernels. They are cached, so only this first run is delayed.")
    if cached_overload:
        dispatcher.add_overload(cached_overload)
    else:
        warn_once(compilation_notice)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    _dispatchers[function] = dispatcher
    return not cached_overload


def _load_cached_overload(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """Read compiled code from the cache of `dispatcher`, or return None on a miss.

    Numba's public path initializes the whole compiler first, which takes longer than a short command. This private API
    is the reason for the upper bound on numba in pyproject.toml.
    """
    with dispatcher._cache._guard_against_spurious_io_errors():
        return dispatcher._cache._load_overload(signature, dispatcher.targetctx)
    return None


def _to_numba_type(annotation: Any) -> Any:
    if annotation in (int, bool, float):
        return numba.typeof(annotation())  # the type of the default value, such as `int()`
    dtype_name, direction = annotation.__metadata__
    return numba.types.Array(getattr(numba.types, dtype_name), 1, "C", readonly=direction == "in")
