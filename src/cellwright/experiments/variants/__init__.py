"""Greff et al.'s (2015) study: a random search for each cell, and a test of the best trials of each."""

from importlib.util import find_spec

from cellwright.errors import InputError

if not all(map(find_spec, ("optuna", "scipy", "sklearn"))):
    raise InputError(
        'the study needs Optuna, SciPy and scikit-learn; install them with pip install "cellwright[study]"'
    )

from cellwright.experiments.variants.study import run

__all__ = ["run"]
