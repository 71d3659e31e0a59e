"""A trained language model's perplexity with its recurrent layers frozen to each precision.

python benchmarks/frozen_perplexity.py RUN FILE
"""

import sys

import cellwright as cw

run, file = sys.argv[1:]
model = cw.load(run)
layer = model.network.recurrent
for precision in "float32", "bfloat16", "int8":
    model.network.recurrent = frozen = cw.freeze(layer, precision)
    print(f"{frozen.precision:10}{model.perplexity(file):.3f}")
