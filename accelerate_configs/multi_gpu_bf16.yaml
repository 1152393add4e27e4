# Several GPUs in one machine, when the model fits on each: DDP in bf16, compiled and captured. Set --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
mixed_precision: bf16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_mode: reduce-overhead
