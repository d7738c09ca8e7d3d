"""OpenAI's, Anthropic's and the pooling APIs, over HTTP or on a batch file."""
