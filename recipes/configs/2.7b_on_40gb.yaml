# Train every weight of a 2.7B model on one 40 GB card, with fp32 masters. Add --train_file and --output_dir.
# To see the memory plan: --dry_run --gpu_memory 39.39GiB
model_name_or_path: EleutherAI/pythia-2.8b
mixed_precision: bf16
master_weights: compact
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
