"""The engine's options, and the one home of their defaults."""

from dataclasses import dataclass

from samebits.errors import check_choice, check_integer, check_number

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    # These decide the bits, and show in the fingerprint.
    device: str = "auto"
    numerics: str = "default"
    dtype: str = "auto"

    # These decide only speed and memory. None leaves the choice to the engine.
    threads: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        gpus = [f"cuda:{index}" for index in range(16)] if str(self.device).startswith("cuda:") else []
        check_choice("device", self.device, ["auto", "cpu", "cuda", *gpus])
        check_choice("numerics", self.numerics, ["default", "portable"])
        check_choice("dtype", self.dtype, ["auto", "bfloat16", "float16", "float32"])
        check_integer("max_num_seqs", self.max_num_seqs, 1, 16384)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        check_choice("enable_prefix_caching", self.enable_prefix_caching, [True, False])
        limits = {"threads": 1024, "max_num_batched_tokens": 65536, "kv_cache_tokens": 2**30, "max_model_len": 2**24}
        for name, limit in limits.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, limit)
