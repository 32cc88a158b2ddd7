"""What the OpenCL and CUDA backends share: the C renderer, device memory, and their interface."""
