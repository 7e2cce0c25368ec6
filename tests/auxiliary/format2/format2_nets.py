"""The factory that the stored model beside this file needs."""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 4), nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.first(x.view(12, 5)).sin()
        return {"hidden": hidden, "probability": self.last(hidden).sigmoid()}


def build():
    return Net()
