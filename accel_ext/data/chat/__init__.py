"""Stage 4, for chat: from a conversation to tokens and labels, through the chat template."""
