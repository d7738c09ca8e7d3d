"""OpenAI's completions and chats, with vLLM's extra fields."""
