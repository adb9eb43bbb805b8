"""The `doctor` command: what works on this hardware, found by running it."""

from functools import partial

from prime_megatron.config import Config
from prime_megatron.distributed.channel import RolloutChannel
from prime_megatron.distributed.heartbeat import Heartbeat
from prime_megatron.distributed.world import choose_dtype, join_world
from prime_megatron.doctor import folders, grading, machine, network, sizing, tasks, training
from prime_megatron.doctor.examination import Examination
from prime_megatron.doctor.fused import FusedPaths
from prime_megatron.settings.kernels import KernelsConfig
from prime_megatron.settings.parallel import ParallelConfig


def doctor(config: Config | None, heartbeat: Heartbeat) -> None:
    """Runs on every rank, and prints a verdict for each component. Ends in a RunError if any failed."""
    device = join_world()
    dtype = choose_dtype(config.model.dtype if config else "auto", device)
    examination = Examination(heartbeat)
    check, check_together, gather = examination.check, examination.check_together, examination.gather

    for name in machine.PACKAGES:
        check_together(name, partial(machine.package, name, gather))
    check("device", partial(machine.compute, device, dtype))
    check("compile caches", folders.compile_caches)
    if config:
        check_together("run.dir", partial(folders.shared_run_folder, config.run.dir, gather))
    check("math verifier", grading.math_verifier)
    check("code sandbox", grading.code_sandbox)
    if config and config.rollout.environment_class:
        check("environment", partial(grading.environment_class, config.rollout))
    check_together("network interfaces", partial(network.interfaces, gather))
    check_together("all-reduce in a node", partial(network.within_nodes, device, gather))
    check_together("all-reduce between nodes", partial(network.between_nodes, device, gather))

    channel = RolloutChannel(config.rollout.ranks) if config and config.rollout.ranks else None
    if config and channel:
        if channel.generates:  # from here on, a failure of theirs ends the job with its own message
            training.serve_steps(config, channel, heartbeat)
            return
        examination.connect()

    kernels, layout = (config.usable_kernels, config.parallel) if config else (KernelsConfig(), ParallelConfig())
    with_experts, with_delta_net = (tasks.has_experts(config), tasks.has_delta_net(config)) if config else (True, False)
    fused = FusedPaths(kernels, layout, device, dtype, with_experts, with_delta_net)
    fused.examine(examination)
    check_together("attention backend", lambda: sizing.attention(config, fused.runtime()))
    if config:
        check("settings", partial(sizing.unused_keys, config, device))
        check_together("memory plan", partial(sizing.memory, config, device, dtype))
    embedded = [*fused.overrides, "rollout.engine=embedded"]
    for algorithm, settings in tasks.runs(config, examination.ranks).items():
        check_together(
            f"{config.algorithm.title if config else algorithm.upper()} steps",
            partial(training.steps, algorithm, [*settings, *embedded], heartbeat),
        )
    if not config:
        settings = tasks.expert_run(examination.ranks)
        check_together("PRIME steps with experts", partial(training.steps, "prime", [*settings, *embedded], heartbeat))
    name = f"{config.algorithm.title if config else 'PRIME'} steps with vLLM"
    check_together(name, partial(training.steps_with_vllm, config, fused.overrides, device, heartbeat))
    if config and channel:
        check_together(
            "rollout ranks", partial(training.steps_with_rollout_ranks, config, channel, fused.overrides, heartbeat)
        )
    examination.conclude(list(machine.PACKAGES))
