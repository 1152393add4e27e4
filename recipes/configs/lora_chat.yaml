# LoRA on chat or prompt/completion data, with packed examples. Add --train_file and --output_dir.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
block_size: 1024
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
learning_rate: 3.0e-4
lr_scheduler_type: cosine
num_warmup_steps: 3
num_train_epochs: 3
early_stopping_patience: 1
