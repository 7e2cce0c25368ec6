from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from robust_transfer.contracts import Episodes, Head, Stage, Task, Training
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.nn import MultiTask
from robust_transfer.training.episodes import EpisodeBatches, EpisodeStep
from robust_transfer.training.objectives import StageObjective
from small import learn, small


def blobs(**changes):
    """Only the first 2 of 8 features tell classes apart. The rest are louder noise."""
    random, sizes = np.random.default_rng(0), {"a": 6, "b": 2, "c": 5, "d": 7, "target": 3}
    task = np.repeat(list(sizes), [40 * classes for classes in sizes.values()])
    y = np.concatenate([np.arange(40 * classes) % classes for classes in sizes.values()])
    angle = 2 * np.pi * y / np.array([sizes[name] for name in task])
    x = random.normal(size=(len(y), 8)) * [0.1, 0.1, *[2] * 6]
    x[:, :2] += np.stack([np.cos(angle), np.sin(angle)], axis=1)
    np.savez("blobs.npz", x=x.astype("float32"), y=y, task=task)
    data = {"name": "arrays", "path": "blobs.npz", "target_task": "target", "shots": 2}
    source = {"min_steps": 150, "learning_rate": 0.03}
    algorithm = {"name": "prototypes", "source": source, "target": {"objective": "certified"}}
    representation = {"name": "mlp", "hidden": [], "features": 16}
    return small(data=data, algorithm=algorithm | changes, representation=representation)


def episode_stage(training, rows=(3, 5, 1, 4)):
    y = torch.repeat_interleave(torch.tensor(rows))
    x = torch.rand(len(y), 2, generator=torch.Generator().manual_seed(0))
    tasks = [Task("only", x, y, tuple("abcd"))]
    model = MultiTask(nn.Identity(), tasks, Head())
    return Stage("source", model, tasks, training, episodes=Episodes(3, 4))


def test_the_loss_is_the_worst_over_the_box_of_a_left_out_nearest_mean():
    job, stage = prepare(small()), episode_stage(Training("certified", batch_size=12))
    batch = EpisodeBatches(stage, 0)[0]
    certified = job.setup.objective("certified")
    bound = StageObjective(stage, job.setup, certified, certified.traits, "")
    x, y, losses = batch.x, batch.blocks[0].y, []
    assert sorted(y.bincount().tolist()) == [3, 4, 4]  # the class of one row cannot take part
    for row in range(len(x)):
        others = torch.arange(len(x)) != row
        means = torch.stack([x[others & (y == label)].mean(dim=0) for label in range(3)])
        corners = x[row] + 0.02 * torch.tensor(list(product([-1.0, 1.0], repeat=2)))
        logits = -2 * torch.cdist(corners, means).square()
        losses.append((logits - logits[:, y[row], None]).amax(dim=0).logsumexp(dim=0))
    found = EpisodeStep(bound, batch, job.config.threat, None).mean(certified.value)
    torch.testing.assert_close(found, torch.stack(losses).mean())


def test_ranks_share_out_the_same_episodes():
    stage = episode_stage(Training(batch_size=24))
    shares = [EpisodeBatches(stage, 0, rank=rank, ranks=2)[5] for rank in range(2)]
    assert torch.equal(torch.cat([share.x for share in shares]), EpisodeBatches(stage, 0)[5].x)
    assert [float(share.blocks[0].weight.sum()) for share in shares] == pytest.approx([1, 1])


def test_episodes_find_the_features_that_two_shots_cannot():
    def accuracy(model, task):
        outputs = model(task.x)
        found = outputs.argmax(dim=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0
        return (found == task.y).float().mean()

    learner, model = learn(blobs())
    tasks = learner.job.tasks
    _, raw = learn(blobs(), "algorithm=scratch", "representation=identity")
    assert accuracy(model, tasks.test) > 0.95 and accuracy(raw, tasks.test) < 0.8
    for index, source in enumerate(tasks.sources):  # their heads are their class means
        assert accuracy(learner.transferred.task_model(index), source) > 0.9


def test_shrink_empties_all_layers_but_the_first():
    changes = {"shrink": 3, "source": {"min_steps": 30, "min_epochs": 1, "learning_rate": 0.03}}
    learner, _ = learn(blobs(**changes), "representation.hidden=[8]")
    first, second = (m.weight for m in learner.transferred.body.modules() if type(m) is nn.Linear)
    assert (first != 0).all() and (second == 0).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.shots=1", "at least 2"),
        ("data.kind=regression", "two classes of two rows"),
    ],
)
def test_what_episodes_cannot_do_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        prepare(blobs(), [override, "data.shots=null"])
