"""What the TPU and GPU compilers say of each workload, with no hardware. None of it is a speed."""
