# One GPU without bf16 (V100, T4): fp16 with loss scaling, compiled and captured.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
mixed_precision: fp16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_mode: reduce-overhead
