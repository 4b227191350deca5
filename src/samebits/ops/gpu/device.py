"""The GPU that kernels run on."""

from dataclasses import dataclass

import torch
import triton

from samebits.errors import ResourceError

_OLDEST = 80  # the first with bfloat16 tensor cores


@dataclass(frozen=True)
class Gpu:
    place: torch.device
    name: str
    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # for one program
    utilization: float = 1.0

    @property
    def is_real(self) -> bool:
        return self.place.type == "cuda"

    def free_bytes(self) -> int:
        if not self.is_real:
            return 1 << 30
        free, total = torch.cuda.mem_get_info(self.place)
        reusable = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return max(0, int(free + reusable - (1 - self.utilization) * total))


def find_gpu(device: str, utilization: float) -> Gpu:
    """`device` is cuda or cuda:N."""
    if triton.knobs.runtime.interpret:
        return Gpu(torch.device("cpu"), "Triton's interpreter", 0, 2, 200_000)
    if not torch.cuda.is_available() or torch.version.cuda is None:
        reason = "no NVIDIA GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise ResourceError(f"device={device} cannot be used: {reason}")
    index = torch.device(device).index
    index = torch.cuda.current_device() if index is None else index
    if index >= torch.cuda.device_count():
        raise ResourceError(f"device={device} cannot be used: there are {torch.cuda.device_count()} GPUs")
    card = torch.cuda.get_device_properties(index)
    architecture = 10 * card.major + card.minor
    if architecture < _OLDEST:
        raise ResourceError(f"the {card.name} is too old: it is sm_{architecture}, and sm_{_OLDEST} or later is needed")
    place = torch.device("cuda", index)
    return Gpu(
        place, card.name, architecture, card.multi_processor_count, card.shared_memory_per_block_optin, utilization
    )
