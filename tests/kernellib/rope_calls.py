"""Draws calls of `rope` for Hypothesis."""

import numpy as np
from hypothesis import strategies as st

from tests.kernellib.reference import FLOATS, normal


@st.composite
def calls(draw, dtypes=FLOATS):
    shape = draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    seq_axis, feature_axis = draw(st.permutations(range(len(shape))))[:2]
    shape[seq_axis] = draw(st.sampled_from([1, 3, 17, 40]))
    shape[feature_axis] = draw(st.sampled_from([2, 7, 24, 64, 70]))
    batched = draw(st.booleans()) and seq_axis and feature_axis
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    positions = rng.integers(0, 2**20, (shape[0], shape[seq_axis]) if batched else shape[seq_axis])
    options = {
        "seq_axis": seq_axis - draw(st.sampled_from([0, len(shape)])),
        "feature_axis": feature_axis,
        "interleaved": draw(st.booleans()),
        "rotary_dim": 2
        * (shape[feature_axis] // 2 - draw(st.integers(0, shape[feature_axis] // 4))),
        "theta": draw(st.sampled_from([10000.0, 500000])),
    }
    return normal(shape, draw(st.sampled_from(dtypes))), positions, options
