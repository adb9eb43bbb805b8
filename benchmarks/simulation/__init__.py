"""Stand-ins for a cluster's clock, network and GPUs, under which the real sampler and `VllmEngine` run."""
