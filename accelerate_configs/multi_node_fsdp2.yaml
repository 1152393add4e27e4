# Several machines with hybrid sharding: FSDP2 inside each, and one all-reduce between them per update.
# Run it on each with --machine_rank and --main_process_ip, and set the counts.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false
parallelism_config:
  parallelism_config_dp_replicate_size: 2  # the machines
  parallelism_config_dp_shard_size: 8  # the GPUs of one
dynamo_config:
  dynamo_backend: INDUCTOR
