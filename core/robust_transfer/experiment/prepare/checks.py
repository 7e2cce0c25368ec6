"""Whether the data and the configured parts fit together."""

from dataclasses import fields, is_dataclass

import torch
from torch import nn

from robust_transfer.adapter.tokens import refuse_tokens
from robust_transfer.attacking import check_attack
from robust_transfer.config.schema import Config
from robust_transfer.contracts import (
    AttackSetting,
    ChecksInputs,
    Enclosed,
    Scoring,
    Setup,
    Task,
    Tasks,
    Threat,
    Training,
    kinds_of,
)
from robust_transfer.contracts.algorithm_abilities import ChecksTasks
from robust_transfer.errors import InputError, PluginError, cause_of, require
from robust_transfer.evaluation.curve import threats_by_size
from robust_transfer.evaluation.voting import out_of_reach, smoothing_for
from robust_transfer.nn import is_affine, unknown_layers
from robust_transfer.randomness import isolated
from robust_transfer.registry import Registry


def every_task(tasks: Tasks) -> list[Task]:
    extra = [task for task in (tasks.validation, tasks.test, tasks.unlabelled) if task]
    return [*tasks.sources, *tasks.source_tests, tasks.train, *extra]


def check_tasks(tasks: Tasks, name: str) -> None:
    """Refuse what a dataset returns unless it keeps the contract of `Tasks`."""
    if not isinstance(tasks, Tasks):
        raise PluginError(f"The dataset {name!r} must return Tasks, not {type(tasks).__name__}.")
    seen: set[int] = set()
    for task in (*every_task(tasks), *tasks.held_out_tasks):
        where = f"The task {task.name!r} of the dataset {name!r}"
        require(
            len(task) and task.y.shape == task.x.shape[:1],
            f"{where} needs rows, and one label for each.",
        )
        require(
            task.shape == tasks.train.shape,
            f"{where} has inputs {task.shape}; the target has {tasks.train.shape}.",
        )
        require(
            task.x.dtype in (torch.float32, torch.uint8),
            f"{where} must hold float32 or uint8 inputs.",
        )
        if task.lazy:  # each read checks its values. The first should come before the run
            task.extremes()
        elif id(task.x) not in seen and task.x.is_floating_point():
            require(
                torch.stack(task.x.aminmax()).isfinite().all(),
                f"{where} holds NaN or infinite inputs.",
            )
        seen.add(id(task.x))
        if task is tasks.unlabelled:
            continue
        if task.classes is None:
            require(
                task.y.is_floating_point() and task.y.isfinite().all(),
                f"{where} needs finite float labels.",
            )
        else:
            indices = (
                task.y.dtype == torch.long
                and task.y.min() >= 0
                and task.y.max() < len(task.classes)
            )
            require(len(task.classes) > 1, f"{where} has only one class.")
            require(indices, f"{where} needs int64 labels that index its classes.")
    require(
        tasks.train.classes == tasks.test.classes,
        f"The dataset {name!r} gives the target two lists of classes.",
    )


def check_job(config: Config, setup: Setup, tasks: Tasks, registry: Registry) -> list[str]:
    """Raise InputError for what cannot work, and return warnings for what is merely doubtful."""
    threat, target = config.threat, tasks.train
    require(not tasks.test_only, "data.test_only leaves no rows to train on. It is for `evaluate`.")
    for task in [target, *tasks.sources]:
        require(
            task.kind in kinds_of(config.loss),
            f"The loss {registry.name_of(config.loss)!r} does not suit "
            f"the {task.kind} task {task.name!r}.",
        )
    if isinstance(config.algorithm, ChecksTasks):
        config.algorithm.check(tasks.sources, target, setup)

    with isolated(0):
        body = config.representation.build(target.shape)
        _try_representation(body, registry.name_of(config.representation), tasks)
    warnings = check_evaluation(config, tasks, registry, is_affine(body))
    trainings = trainings_of(config.algorithm)
    require(
        tasks.validation is not None or not any(each.uses_validation for each in trainings),
        "`keep: best` and `patience` need validation rows. Set data.validation_size.",
    )
    traits = {str(each.objective): setup.objective_traits(each.objective) for each in trainings}
    kinds = {task.kind for task in [target, *tasks.sources]}
    for name, declared in traits.items():
        suits = kinds.intersection(declared.kinds)
        require(suits, f"The objective {name!r} does not suit {target.kind} tasks.")
    certified = next((name for name, declared in traits.items() if declared.certifies), None)
    if certified:
        require(
            isinstance(threat, Enclosed),
            f"The {certified} objective needs a threat with an enclosing box. "
            "Use objective=adversarial.",
        )
    if unknown := ", ".join(unknown_layers(body)):
        if certified:
            raise InputError(f"The {certified} objective has no rule for the layer {unknown}.")
        name = registry.name_of(config.representation)
        warnings.append(
            f"The representation {name!r} holds the layer {unknown}, which has no layer rule. "
            "Loading the model may need the same plugin, to build it again."
        )
    for kind in kinds:
        if not traits or any(declared.attacks for declared in traits.values()):
            setting = AttackSetting(threat, kind, is_affine(body))
            warnings += check_attack(config.attack, registry.name_of(config.attack), setting)
    return warnings


def check_evaluation(config: Config, tasks: Tasks, registry: Registry, linear: bool) -> list[str]:
    """The part of `check_job` that does not concern training."""
    threat, target, warnings = config.threat, tasks.train, []
    check_domain(threat, tasks)
    require(
        config.evaluation.tolerance is None or target.kind == "regression",
        f"evaluation.tolerance is for regression, but the target is a {target.kind} task.",
    )
    if smoothing := smoothing_for(config.evaluation.certifiers, threat, target):
        require(
            config.decision is None,
            "A smoothed model decides by a majority of votes, so it takes no `decision`.",
        )
        needed = smoothing.needed_share(threat, target.inputs(slice(1)))
        if problem := out_of_reach(smoothing, needed):
            raise InputError(problem)
    if config.decision:
        config.decision.check(tasks)
    if curve := config.evaluation.curve:
        require(len(tasks.test), "evaluation.curve needs test rows, and the data has none.")
        threats_by_size(threat, curve, Scoring(target.kind, None, config.evaluation.tolerance))
    for attack in config.evaluation.attacks:
        setting = AttackSetting(threat, target.kind, linear, seeks_errors=True)
        warnings += check_attack(attack, registry.name_of(attack), setting)
    return warnings


def check_domain(threat: Threat, tasks: Tasks) -> None:
    if isinstance(threat, ChecksInputs):
        pools = {id(task.x): task for task in (*every_task(tasks), *tasks.held_out_tasks)}.values()
        ends = [Task(task.name, task.extremes(), task.y[:2], None).inputs() for task in pools]
        threat.check(torch.cat(ends))


def _try_representation(body: nn.Module, name: str, tasks: Tasks) -> None:
    """Try it on two rows, where tokens or the inputs' layout may not suit it."""
    what, x = f"The representation {name!r}", tasks.train.inputs(slice(2))
    if not isinstance(body, nn.Module):
        return
    refuse_tokens(body.eval(), x, what)
    if "shape" in tasks.advice:
        try:
            body(x.clone())
        except Exception as error:  # a plugin's forward may raise anything
            raise InputError(
                f"{what} fails on inputs of shape {tasks.train.shape} ({cause_of(error)})."
            ) from error


def trainings_of(algorithm: object) -> list[Training]:
    """The settings of the algorithm's stages, as far as its own settings show them."""
    settings = (
        [getattr(algorithm, f.name) for f in fields(algorithm)] if is_dataclass(algorithm) else []
    )
    return [setting for setting in settings if isinstance(setting, Training)]
