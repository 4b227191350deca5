"""From a checkpoint to a decoder."""
