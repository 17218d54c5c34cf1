import re

import jax
import numpy as np

from egopipe.data.stats import kernels


def test_the_kernels_for_cuda_use_no_operation_that_tf32_would_round():
    block, keys = np.zeros((8, 3), np.float32), np.zeros((2, 3), np.uint32)
    search = kernels.Search(keys, keys, np.uint32(4), np.uint32(0), block[0])
    with jax.enable_x64():
        traced = [
            kernels.column_sums.trace(block),
            kernels.add_counts.trace(np.zeros(24, np.uint32), block, np.int32(8), search),
            kernels.window_statistics.trace(block, block[:, :2], np.ones(2, bool), np.zeros(8)),
        ]
        programs = "".join(each.lower(lowering_platforms=("cuda",)).as_text() for each in traced)
    assert not re.search(r"stablehlo\.(dot|convolution)", programs)
    assert set(re.findall(r"applies stablehlo\.add .*-> tensor<\d+x(\w+)>", programs)) == {"f64"}
