"""Bounds on what clients can ask, well above real use. docs/server.md lists them."""

BODY_BYTES = 16 * 2**20
HEADER_BYTES = 64 * 1024  # with the request line
HEADERS = 256
NESTING = 64
FIELDS = 256
VALUES = 2**21  # in a body's JSON, with the keys
CONTAINERS = 2**18  # lists and objects among them
KEYS = 2**18 + 2**16  # among them, which are slow to parse; logit_bias may have most
STOPS = 256
STOP_LENGTH = 1024
BAD_WORDS = 4096
TOKEN_IDS = 2**18  # in a parameter such as logit_bias
LOGPROB_TOKEN_IDS = 128
REQUEST_ID = 256  # characters
LOGGED_PROMPT = 2**16  # characters or ids
UNKNOWN_FIELDS = 256  # names that are logged
MESSAGES = 2**16
TOOLS = 1024
CHOICES = 2048  # of one request: its prompts times n
OPEN_CHOICES = 8192  # running or waiting
TOKENIZED = 2**20  # by /tokenize and /detokenize, unless the context is longer
UNREAD_TOKENS = 100_000  # with their logprobs, while a stream's client reads nothing
PROMPT_LOGPROBS = 2**22  # in one answer
CONNECTIONS = 10_000
UPLOAD_PAUSE_SECONDS = 30
STALL_SECONDS = 300  # for a whole body, and for a client that neither sends nor reads
