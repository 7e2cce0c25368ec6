"""A Lightning trainer for one stage, at this process's place among the ranks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy

from robust_transfer.randomness import isolated
from robust_transfer.training.batch_statistics import has_batch_norm
from robust_transfer.training.batches import Batches
from robust_transfer.training.callbacks.ranks import AgreeOnStopping, Throughput
from robust_transfer.training.callbacks.reporting import ReportEpochs, RunLogger
from robust_transfer.training.callbacks.resuming import Resume, SaveCheckpoints, trained_checkpoint
from robust_transfer.training.callbacks.weights import BestEpoch, MovingAverage
from robust_transfer.training.checkpoints import Checkpoint
from robust_transfer.training.distributed import World
from robust_transfer.training.module import StageModule
from robust_transfer.training.signals import held_signals
from robust_transfer.training.stage_work import Reporting, StageWork

CURVE_POINTS = 100


def train(work: StageWork, world: World, reporting: Reporting, batches: Batches) -> Checkpoint:
    """Take the steps that are left. With several ranks, the process group exists already."""
    module, throughput = StageModule(work, batches, world), Throughput()
    training = work.stage.training
    stateful: list[pl.Callback] = [MovingAverage(training.ema)] if training.ema else []
    if training.uses_validation:
        stateful.append(BestEpoch(training.keep == "best", training.patience))
    stateful += work.callbacks
    with held_signals() as signals, isolated(work.seed), _quiet():
        agreement = AgreeOnStopping(signals) if world.size > 1 else None
        callbacks = [
            *([Resume(work.start, stateful)] if work.start else []),
            *stateful,
            throughput,
            *([agreement] if agreement else []),
            *([ReportEpochs(reporting.on_epoch)] if reporting.on_epoch else []),
            SaveCheckpoints(reporting.save, stateful, agreement.signals if agreement else signals),
        ]
        trainer = pl.Trainer(
            **_placement(world, has_batch_norm(module.model)),
            callbacks=callbacks,
            max_epochs=module.batches.epochs,
            accumulate_grad_batches=training.accumulate,
            gradient_clip_val=training.clip_norm,
            limit_val_batches=None if work.validation else 0,
            check_val_every_n_epoch=_epochs_between_validations(work, module.batches.epochs),
            num_sanity_val_steps=0,
            inference_mode=False,
            logger=RunLogger(reporting.log) if work.callbacks else False,
            log_every_n_steps=min(50, -(-module.batches.steps // CURVE_POINTS)),
            default_root_dir=work.folder,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in work.callbacks),
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        trainer.fit(module)
        done = trained_checkpoint(module)
        if signals and reporting.save:
            reporting.save(done)
    return replace(done, state=done.state | {"rows_per_second": throughput.rows_per_second})


def _epochs_between_validations(work: StageWork, epochs: int) -> int:
    """Every epoch if something may act on the figures. Else enough for a curve, and the last."""
    if work.callbacks or work.stage.training.uses_validation:
        return 1
    return next(n for n in range(-(-epochs // CURVE_POINTS), 0, -1) if epochs % n == 0)


def _placement(world: World, batch_norm: bool) -> dict[str, Any]:
    # A head may have no row on a rank, or in a whole batch: then its gradient must stay None.
    ddp: dict[str, Any] = {"find_unused_parameters": True}
    if batch_norm:
        # BatchNorm has collectives in the backward pass, and ranks must make all in one order.
        # With a single bucket, DDP reduces the gradients once that pass is over.
        ddp["bucket_cap_mb"] = 2**20
    settings: dict[str, Any] = {
        "accelerator": "cuda" if world.gpu else "cpu",
        "devices": [world.device.index] if world.gpu else 1,
        "num_nodes": world.size,
        "strategy": DDPStrategy(**ddp) if world.size > 1 else "auto",
        "plugins": [_Launched(world.rank)],
    }
    if world.precision != "16-mixed":
        return settings | {"precision": world.precision}
    # Given by name, Lightning would use bfloat16 on a CPU.
    scaler = torch.amp.GradScaler(world.device.type)
    settings["plugins"].append(MixedPrecision("16-mixed", world.device.type, scaler))
    return settings


class _Launched(LightningEnvironment):
    """Stops Lightning from starting processes, or guessing at them from Slurm's variables.

    Each rank is presented as a node with one device, which suits every way of launching.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.rank

    def teardown(self) -> None:
        """Lightning's would remove WORLD_SIZE from the environment."""


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's advice is about settings that users do not control here. Callbacks may speak."""
    wanted = {
        logging.getLogger("pytorch_lightning"): logging.ERROR,
        logging.getLogger("lightning_fabric"): logging.ERROR,
        logging.getLogger("pytorch_lightning.callbacks"): logging.INFO,
    }
    before = {logger: logger.level for logger in wanted}
    try:
        for logger, level in wanted.items():
            logger.setLevel(level)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", module=r"pytorch_lightning(?!\.callbacks)|lightning_f"
            )
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # in float16
            yield
    finally:
        for logger, level in before.items():
            logger.setLevel(level)
