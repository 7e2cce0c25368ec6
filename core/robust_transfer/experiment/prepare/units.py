"""Whether a dataset's bytes stand for x / 255, or for themselves."""

from dataclasses import replace

from robust_transfer.contracts import DependsOnData, Task, Tasks, Threat
from robust_transfer.evaluation.units import in_own_units
from robust_transfer.experiment.prepare.checks import every_task


def bytes_fit_domain(tasks: Tasks, threat: Threat) -> bool:
    """Whether the inputs are bytes that lie in the threat's domain as they stand."""
    pools = {id(task.x): task for task in every_task(tasks)}.values()
    if any(task.x.is_floating_point() for task in pools):
        return False
    threat = threat.for_tasks(tasks) if isinstance(threat, DependsOnData) else threat
    return all(in_own_units(threat, task.extremes()) for task in pools)


def with_bytes_as_they_are(tasks: Tasks) -> Tasks:
    """The tasks with their bytes as floats. Inputs that were shared stay shared."""
    shared = {id(task.x): task.x for task in (*every_task(tasks), *tasks.held_out_tasks)}
    pools = {key: x.float() for key, x in shared.items()}

    def converted(task: Task) -> Task:
        return task.converted(pools[id(task.x)])

    inputs = tasks.described_inputs
    return replace(
        tasks,
        sources=tuple(map(converted, tasks.sources)),
        source_tests=tuple(map(converted, tasks.source_tests)),
        held_out_tasks=tuple(map(converted, tasks.held_out_tasks)),
        train=converted(tasks.train),
        validation=tasks.validation and converted(tasks.validation),
        test=converted(tasks.test) if tasks.test else converted(tasks.train).without_rows(),
        unlabelled=tasks.unlabelled and converted(tasks.unlabelled),
        inputs=replace(inputs, encoding={**inputs.encoding, "bytes": "as_is"}),
        notes=(
            *tasks.notes,
            "The inputs are bytes that fit threat.domain, so they are not divided by 255.",
        ),
    )
