import torch
from scipy import stats
from torchvision.transforms.v2 import functional as reference

from fedsweep.data.augment import CROP_PADDING, HUE, JITTER, crop_and_flip, draws, jitter

IMAGES = torch.randint(256, (12, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
DRAWS = draws(torch.tensor([7]), 12)


def test_crop_and_flip_match_torchvision():
    rows = torch.arange(12).flip(0)
    for row, draw, got in zip(rows, DRAWS, crop_and_flip(IMAGES, rows, DRAWS), strict=True):
        top, left = (int(u * (2 * CROP_PADDING + 1)) for u in draw[:2])
        wanted = reference.crop(reference.pad(IMAGES[row], [CROP_PADDING]), top, left, 32, 32)
        assert torch.equal(got, reference.horizontal_flip(wanted) if draw[2] < 0.5 else wanted)


def test_jitter_matches_torchvision():
    images = IMAGES / 255
    images[0] = 0.5
    for image, draw, got in zip(images, DRAWS * 2 - 1, jitter(images, DRAWS), strict=True):
        wanted = reference.adjust_brightness(image, 1 + JITTER * float(draw[3]))
        wanted = reference.adjust_contrast(wanted, 1 + JITTER * float(draw[4]))
        wanted = reference.adjust_saturation(wanted, 1 + JITTER * float(draw[5]))
        wanted = reference.adjust_hue(wanted, HUE * float(draw[6]))
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


def test_every_image_has_its_own_uniform_draw():
    numbers = draws(torch.arange(100) * 42_949_672, 64)
    assert len(numbers.unique(dim=0)) == 6400
    assert stats.kstest(numbers.flatten(), "uniform").pvalue > 0.001
    assert (torch.corrcoef(numbers.T) - torch.eye(7)).abs().max() < 0.05


def test_a_lane_draws_the_same_whatever_is_beside_it():
    assert torch.equal(draws(torch.tensor([3, 7]), 12)[12:], DRAWS)
