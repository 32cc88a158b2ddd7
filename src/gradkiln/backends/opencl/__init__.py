"""GPUs of any maker, through OpenCL 1.2."""
