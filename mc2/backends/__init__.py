"""Moving rows between ranks.

A transfer runs a callback for each piece of the rows: ``consume`` in a gather, and ``produce`` in a scatter or an
all-reduce. A callback makes no collective, draws no random numbers, keeps none of its arguments, and may get no rows.
A *side tensor* is a narrow matrix with a row for each token. It is sent the same way, whole.
"""

from mc2.backends import pipelined, reference

TRANSFERS = {"pipelined": pipelined, "reference": reference}
"""The backends that take any callback. Both have the ``gather`` and ``reduce`` that ``reference.py`` describes."""
