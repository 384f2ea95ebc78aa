# The base model's blocks sharded over the GPUs of one machine. Set --num_processes to the number of GPUs:
#
#   accelerate launch --config_file examples/accelerate/fsdp.yaml --num_processes 4 -m peft_tcl train ...
#
# With CUDA_VISIBLE_DEVICES empty, it runs on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 2
