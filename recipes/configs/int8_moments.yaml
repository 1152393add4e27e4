# Train every weight of a 2.7B model on one 24 GB card, with 8-bit moments. Add --train_file and --output_dir.
# To see the memory plan: --dry_run --gpu_memory 23.6GiB
model_name_or_path: EleutherAI/pythia-2.8b
mixed_precision: bf16
master_weights: compact
moments: int8
gradient_checkpointing: true
block_size: 1024
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 16
learning_rate: 1.0e-5
lr_scheduler_type: cosine
weight_decay: 0.1
num_train_epochs: 1
save_dtype: bf16
