# Two processes on the CPU of one machine:
#
#   CUDA_VISIBLE_DEVICES= accelerate launch --config_file examples/accelerate/cpu.yaml -m peft_tcl train ...
#
# MULTI_GPU makes Accelerate start them with torchrun, and with no GPU in sight they talk over gloo.
# Its MULTI_CPU needs MPI, and without that starts only one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
