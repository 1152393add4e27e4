# Debugging on one GPU: bf16 with no compile and no capture, so breakpoints and prints work.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
mixed_precision: bf16
dynamo_config:
  dynamo_backend: EAGER
