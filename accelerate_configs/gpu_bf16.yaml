# One GPU from Ampere on (A100, H100, RTX 30 and later): bf16, compiled and captured.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
mixed_precision: bf16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_mode: reduce-overhead
