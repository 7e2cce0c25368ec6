from itertools import product

import torch
from torch.nn.functional import pad

from robust_transfer_plugins.datasets.augmentation import Augmentation, Augmenter

IMAGE = 0.5 + torch.arange(2 * 5 * 7).view(2, 5, 7) / 200


def results(image=IMAGE, **settings):
    augment = Augmenter(Augmentation(**settings))
    found = augment(image.expand(600, -1, -1, -1), torch.Generator().manual_seed(0))
    return found.unique(dim=0)


def test_crop_gives_exactly_the_windows_of_the_padded_image():
    padded = pad(IMAGE, [2] * 4)
    windows = [
        padded[:, top : top + 5, left : left + 7] for top, left in product(range(5), repeat=2)
    ]
    assert torch.equal(results(crop=2), torch.stack(windows).unique(dim=0))


def test_cutout_gives_exactly_the_squares_around_each_pixel():
    expected = IMAGE.repeat(35, 1, 1, 1)
    for image, (row, column) in zip(expected, product(range(5), range(7)), strict=True):
        image[:, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
    assert torch.equal(results(cutout=3), expected.unique(dim=0))


def test_images_in_other_units_stay_within_their_range():
    assert results(IMAGE + 10, crop=2, cutout=3).min() == (IMAGE + 10).min()
