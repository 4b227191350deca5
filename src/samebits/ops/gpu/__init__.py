"""The GPU back end: Triton kernels, replayed as CUDA graphs. torch provides only memory and streams."""
