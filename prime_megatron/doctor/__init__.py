"""The `doctor` command: what works on this hardware, found by running it."""

from functools import partial

from prime_megatron.doctor import grading, machine, network, training
from prime_megatron.doctor.examination import Examination
from prime_megatron.doctor.fused import FusedPaths
from prime_megatron.world import choose_dtype, join_world


def doctor() -> None:
    """Runs on every rank, and prints a verdict for each component. Ends in a RunError if any failed."""
    device = join_world()
    dtype = choose_dtype("auto", device)
    examination = Examination()
    check, check_together = examination.check, examination.check_together

    for name in machine.PACKAGES:
        check_together(name, partial(machine.package, name, examination.gather))
    check("device", partial(machine.compute, device, dtype))
    check("math verifier", grading.math_verifier)
    check("code sandbox", grading.code_sandbox)
    check_together("all-reduce in a node", partial(network.within_nodes, device, examination.gather))
    check_together("all-reduce between nodes", partial(network.between_nodes, device, examination.gather))

    fused = FusedPaths(device, dtype)
    fused.examine(examination)
    for algorithm, layout in training.layouts(examination.ranks).items():
        overrides = [*layout, *fused.overrides, "rollout.engine=embedded"]
        check_together(f"{algorithm.upper()} steps", partial(training.steps, algorithm, overrides))
    check_together("PRIME steps with vLLM", partial(training.steps_with_vllm, fused.overrides, device))
    examination.conclude()
