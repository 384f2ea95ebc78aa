# One process for each GPU of one machine, each with the whole model. Set --num_processes to the number of GPUs:
#
#   accelerate launch --config_file examples/accelerate/ddp.yaml --num_processes 4 -m peft_tcl train ...
#
# The training arguments choose the precision: bf16 where the GPU has it.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
