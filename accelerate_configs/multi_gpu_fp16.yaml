# The same for GPUs without bf16: DDP in fp16, compiled and captured. Set --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
mixed_precision: fp16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_mode: reduce-overhead
