# Rehearsing a multi-GPU run with no GPU: two CPU processes in one gloo group.
compute_environment: LOCAL_MACHINE
# MULTI_CPU starts one process unless MPI is installed, and this launcher cannot ask for the CPU. So the role tells
# accel_ext's Accelerator to use it; stock's needs ACCELERATE_USE_CPU=true.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
mixed_precision: 'no'
mpirun_config:
  role: accel_ext_cpu
