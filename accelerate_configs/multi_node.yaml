# Several machines with DDP in bf16: run it on each with --machine_rank and --main_process_ip, and set the counts.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
mixed_precision: bf16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_mode: reduce-overhead
