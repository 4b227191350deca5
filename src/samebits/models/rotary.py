"""From a config's rope_parameters to frequencies, without libm."""

from samebits import numerics
from samebits.errors import CheckpointError
from samebits.models.family import Config
from samebits.spec import Rotary, Waves


def rotary_from_config(config: Config, head_size: int) -> Rotary:
    options = config.rope_parameters
    if options["rope_type"] != "default":
        raise CheckpointError(f"the rope_scaling type {options['rope_type']!r} is not implemented")
    return Rotary(Waves(tuple(numerics.power(options["rope_theta"], -i / head_size) for i in range(0, head_size, 2))))
