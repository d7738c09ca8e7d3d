"""Serves a model that can call tools, and runs `frameworks.py` on it with another Python."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from launch import serve

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "auto", "--reasoning-parser", "auto"]
FLAGS += ["--served-model-name", "octavo", "--max-model-len", "4096"]
FLAGS += ["--override-generation-config", '{"temperature": 0, "max_new_tokens": 200}']
FLAGS += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
# No traces, and no list of prices from the internet.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
QUIET |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment with the group `clients`")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--only", default="", help="the checks whose names contain this")
    given = parser.parse_args()
    with serve(given.model, *FLAGS) as (url, _):
        # The clients insist on a key, though the server has none.
        settings = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
        settings |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
        command = [given.python, str(Path(__file__).with_name("frameworks.py")), given.only]
        status = subprocess.run(command, env=os.environ | QUIET | settings).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
