"""A benchmark's baseline must do the job that it is timed on."""

import pytest
import torch

from benchmarks import baselines
from fgvc_layers import CovariancePool, FocusCrop, GeMPool
from tests import references


@pytest.mark.parametrize(
    "name", ["cosine_matrix", "cosine_linear", "distance_matrix", "distance_linear", "l2_cdist", "l2_matmul"]
)
def test_scorers_rank_as_the_definition(name):
    tokens = torch.randn(2, 40, 16, dtype=torch.float64)
    expected = references.scores(tokens, name.split("_")[0])
    assert torch.equal(getattr(baselines, name)(tokens).argsort(), expected.argsort())


@pytest.mark.parametrize("shuffle", [baselines.jigsaw_by_swaps, baselines.jigsaw_by_einops])
def test_jigsaws_move_whole_tiles(shuffle):
    images = torch.arange(16).view(1, 1, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3)
    shuffled = shuffle(images, 4)
    permutation = shuffled[:, 0, ::2, ::2].flatten(1)
    assert sorted(permutation[0].tolist()) == list(range(16)) != permutation[0].tolist()
    assert torch.equal(shuffled, references.jigsaw(images, (4, 4), permutation))


def test_pools_and_the_crop_compute_what_ours_do():
    maps, pool, crop = torch.randn(2, 6, 9, 9), CovariancePool(6, 4), FocusCrop(5)
    torch.testing.assert_close(baselines.gem(maps, 3), GeMPool()(maps))
    torch.testing.assert_close(baselines.covariance_root(maps, pool.project), pool(maps))
    torch.testing.assert_close(
        baselines.crop_by_grid_sample(maps, crop.boxes(maps[:, 0]), 5), crop(maps, maps[:, 0])
    )


@pytest.mark.parametrize("keep_top", [baselines.keep_top, baselines.keep_top_by_indexing])
def test_the_top_tokens_are_kept_best_first(keep_top):
    tokens, scores = torch.randn(2, 3, 4), torch.tensor([[0.0, 2, 1], [5, 3, 4]])
    assert torch.equal(keep_top(tokens, scores, 2), torch.stack([tokens[0, [1, 2]], tokens[1, [0, 2]]]))
