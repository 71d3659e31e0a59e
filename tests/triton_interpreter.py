"""Makes Triton's interpreter quicker, and its products like a GPU's."""

import dataclasses
import functools

import numpy as np
from triton.runtime import interpreter


def truncate_as_tensor_cores_do():
    """The interpreter ignores TF32. A tensor core ignores the last 13 bits of each float32 factor."""
    builder, multiply = interpreter.interpreter_builder, interpreter.interpreter_builder.create_dot

    def truncated(factor):
        return interpreter.TensorHandle((factor.data.view(np.int32) & -0x2000).view(np.float32), factor.dtype)

    def create_dot(a, b, total, precision, *rest):
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = truncated(a), truncated(b)
        return multiply(a, b, total, precision, *rest)

    builder.create_dot = create_dot


def speed_up():
    """Spares some bookkeeping that takes most of the time, and changes no result."""
    # The outcome of the check for integer overflow is ignored outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    numpy_dtype, dtypes = interpreter._get_np_dtype, {}

    def remembered_dtype(kind):
        name = kind.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, numpy_dtype(kind))

    interpreter._get_np_dtype = remembered_dtype

    # Each call of a helper function patches the whole language again, though once in a launch would do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (key := id(function.__globals__)) not in patched:
            patched[key] = patch(function)
        return patched[key]

    @functools.wraps(launch)
    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
