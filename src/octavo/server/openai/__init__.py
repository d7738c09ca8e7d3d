"""OpenAI's completions, chats and responses, with vLLM's extra fields."""
