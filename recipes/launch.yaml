# One process, on a GPU if there is one. It sets no precision, so the recipe picks the best for the device.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
use_cpu: false
