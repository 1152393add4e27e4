# Train every weight of a small model on plain text. Add --train_file and --output_dir.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
block_size: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
learning_rate: 1.0e-4
lr_scheduler_type: cosine
weight_decay: 0.1
num_train_epochs: 3
keep_best: true
