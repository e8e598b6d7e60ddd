"""torch's real CUDA build on a machine with no card. `make nullgpu-check` uses it, through the script `python` here.

shim.c stands in for the driver: memory is the host's, and kernels do nothing. So torch's allocator, device checks and
CUDA graphs run for real. Under TRITON_INTERPRET=1 tensors also get values, from the CPU and Triton's interpreter.
It shows no race, miscompilation or time.
"""
