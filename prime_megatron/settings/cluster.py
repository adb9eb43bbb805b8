"""What `submit` asks of SLURM."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from prime_megatron.settings.section import Section
from prime_megatron.settings.usage import EVERY_COMMAND, FREE, Unused


def _one_line(text: str) -> str:
    # An #SBATCH line ends at a newline however it is quoted.
    if not text.isprintable():
        raise ValueError("must not contain line breaks or control characters")
    return text


def _long_option(text: str) -> str:
    name = text.partition("=")[0]
    if not (name.startswith("--") and name[2:].replace("-", "").isalnum()):
        raise ValueError("must look like --name or --name=value")
    return text


Line = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_one_line)]
LongOption = Annotated[Line, AfterValidator(_long_option)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]

NO_CONTAINER = Unused("there is no cluster.container", lambda run: not run.config.cluster.container)


class ClusterConfig(Section):
    """The job that `submit` writes, and the hardware that `plan` assumes."""

    USAGE = (EVERY_COMMAND, FREE)

    nodes: int = Field(default=1, ge=1, le=10_000)
    """Nodes in the job."""
    gpus_per_node: int = Field(default=8, ge=1, le=1024)
    """Ranks on each node, one for each GPU."""
    request_gpus: bool = True
    """Ask SLURM for the GPUs. Turn it off where SLURM does not count GPUs, or to run on CPUs."""
    cpus_per_gpu: int | None = Field(default=None, ge=1, le=1024)
    """Cores to ask for with each GPU, on nodes that are shared. null: whole nodes, with all their memory."""
    time_limit_minutes: int = Field(default=24 * 60, ge=1, le=525_600)
    """The job's time limit. A run that needs longer saves and is requeued."""
    stop_margin_seconds: int = Field(default=900, ge=1, le=65_535)
    """How long before the time limit the run is told to stop: enough for one step's updates and a checkpoint."""
    max_retries: int = Field(default=2, ge=0, le=1000)
    """How often in a row a job is requeued after it crashed, or ran out of time, without a new checkpoint."""
    partition: str | None = Field(default=None, min_length=1, max_length=4096)
    """SLURM partition; the cluster's default when null."""
    account: str | None = Field(default=None, min_length=1, max_length=4096)
    """SLURM account to charge."""
    job_name: str | None = Field(default=None, min_length=1, max_length=4096)
    """The name shown by `squeue`; the last part of `run.dir` when null."""
    sbatch_options: list[LongOption] = Field(default=[], max_length=256)
    """More options for sbatch, such as `--qos=high`. They override the generated ones."""
    container: str | None = Field(default=None, min_length=1, max_length=4096)
    """The image to run in: a registry reference or `.sqsh` file for Pyxis, a `.sif` file for Apptainer. When null,
    the job uses the Python environment that `submit` runs in."""
    container_runtime: Annotated[Literal["pyxis", "apptainer"], NO_CONTAINER] = "pyxis"
    """What starts `container`."""
    mounts: Annotated[list[Line], NO_CONTAINER] = Field(default=[], max_length=256)
    """More folders for the container, as `PATH` or `SOURCE:TARGET`. The working directory, `run.dir`, and the
    folders of the models, the data and your own code are always mounted."""
    environment: dict[VariableName, Line | int] = Field(default={}, max_length=256)
    """Variables set for every rank, such as `NCCL_SOCKET_IFNAME`. They are written into the job script: pass
    secrets through the environment of `submit` instead."""

    @field_validator("partition", "account", "job_name", "container")
    @classmethod
    def _no_line_breaks(cls, text: str | None) -> str | None:
        return text and _one_line(text)

    @field_validator("time_limit_minutes", mode="before")
    @classmethod
    def _not_a_clock(cls, value: object) -> object:
        if isinstance(value, str) and ":" in value:
            raise ValueError(f"give a number of minutes, such as 1440 for a day, not {value!r:.40}")
        return value

    @model_validator(mode="after")
    def _leave_time_to_train(self) -> Self:
        if self.stop_margin_seconds >= self.time_limit_minutes * 60:
            raise ValueError(
                f"cluster.stop_margin_seconds ({self.stop_margin_seconds}) leaves no time to train within "
                f"cluster.time_limit_minutes ({self.time_limit_minutes}); lower the margin or raise the limit"
            )
        return self
