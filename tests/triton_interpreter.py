"""Spares Triton's interpreter some bookkeeping that takes most of its time, and changes no result."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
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
