# QLoRA on chat: adapters on an 8B model whose frozen weights are in 4 bits. Add --train_file and --output_dir.
# It needs the bitsandbytes extra. To see the memory plan: --dry_run --gpu_memory 16GiB
model_name_or_path: Qwen/Qwen3-8B
load_in_4bit: true
lora_rank: 16
lora_alpha: 32
gradient_checkpointing: true
block_size: 1024
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 2.0e-4
lr_scheduler_type: cosine
num_warmup_steps: 10
num_train_epochs: 1
