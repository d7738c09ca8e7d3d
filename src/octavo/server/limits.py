"""Bounds on what clients can ask, well above real use. docs/server.md lists them."""

BODY_BYTES = 16 * 2**20
NESTING = 64
FIELDS = 256
STOPS = 256
STOP_LENGTH = 1024
BAD_WORDS = 4096
TOKEN_IDS = 2**18  # in a parameter such as logit_bias
TOOLS = 1024
CHOICES = 2048  # of one request: its prompts times n
OPEN_CHOICES = 8192  # running or waiting
OPEN_PROMPT_TOKENS = 2**25  # over those choices
UNREAD_TOKENS = 100_000  # with their logprobs, while a stream's client reads nothing
HELD_LOGPROBS = 2**22  # of one request; a stream holds only those of its prompts
DRAIN_SECONDS = 300
