"""Agent frameworks with their defaults, on the server that the environment names.

`clients.py` starts it. Each check is a tool loop or a structured answer, and returns whether the
model's answer came through.
"""

import asyncio
import json
import sys
import traceback
from collections.abc import Callable
from functools import partial

import agents
import litellm
import pydantic
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

run = asyncio.Runner().run  # one loop, since the frameworks keep their connections
MODEL = "octavo"
WEATHER = "What is the weather in Boston right now?"
CAPITAL = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    city: str


def get_current_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city
    """
    return json.dumps({"temperature": "17 C" if "Boston" in city else "unknown", "sky": "foggy"})


def agents_tools(stream: bool) -> bool:
    agent = agents.Agent(
        "Assistant", model=MODEL, tools=[agents.function_tool(get_current_weather)]
    )

    async def streamed() -> agents.RunResultStreaming:
        result = agents.Runner.run_streamed(agent, WEATHER)
        async for _ in result.stream_events():
            pass
        return result

    result = run(streamed() if stream else agents.Runner.run(agent, WEATHER))
    return "17" in result.final_output


def agents_structure() -> bool:
    agent = agents.Agent("Assistant", model=MODEL, output_type=Capital)
    first = run(agents.Runner.run(agent, CAPITAL))
    second = agents.Runner.run(agent, "And of Italy?", previous_response_id=first.last_response_id)
    return (first.final_output.city, run(second).final_output.city) == ("Paris", "Rome")


def pydantic_ai_tools(provider: str) -> bool:
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[get_current_weather])
    return "17" in run(agent.run(WEATHER)).output


def pydantic_ai_structure(provider: str) -> bool:
    async def streamed() -> Capital:
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=Capital)
        async with agent.run_stream(CAPITAL) as result:
            return await result.get_output()

    return run(streamed()).city == "Paris"


def langchain_tools(make: Callable) -> bool:
    weather, messages = tool(get_current_weather, parse_docstring=True), [HumanMessage(WEATHER)]
    model = make(model=MODEL).bind_tools([weather])
    first, *chunks = model.stream(messages)
    answer = sum(chunks, first)
    return "17" in model.invoke([*messages, answer, *map(weather.invoke, answer.tool_calls)]).text


def langchain_structure(make: Callable) -> bool:
    return make(model=MODEL).with_structured_output(Capital).invoke(CAPITAL).city == "Paris"


def litellm_tools(provider: str) -> bool:
    schema = pydantic.TypeAdapter(get_current_weather).json_schema()
    function = {"name": "get_current_weather", "parameters": schema}
    function["description"] = "Get the current weather in a city"
    ask = partial(
        litellm.completion,
        f"{provider}/{MODEL}",
        tools=[{"type": "function", "function": function}],
    )
    messages = [{"role": "user", "content": WEATHER}]
    answer = litellm.stream_chunk_builder(list(ask(messages, stream=True))).choices[0].message
    (call,) = answer.tool_calls
    result = get_current_weather(**json.loads(call.function.arguments))
    messages += [answer, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return "17" in ask(messages).choices[0].message.content


def litellm_overflow(provider: str) -> bool:
    """Its fallbacks to a larger model depend on this class of error."""
    try:
        litellm.completion(f"{provider}/{MODEL}", [{"role": "user", "content": "word " * 9000}])
    except litellm.ContextWindowExceededError:
        return True
    return False


CHECKS = {
    "Agents SDK, tools": partial(agents_tools, False),
    "Agents SDK, streamed tools": partial(agents_tools, True),
    "Agents SDK, structure and a stored turn": agents_structure,
}
for provider in ("openai", "openai-chat", "anthropic"):
    CHECKS[f"Pydantic AI, {provider}, tools"] = partial(pydantic_ai_tools, provider)
    CHECKS[f"Pydantic AI, {provider}, structure"] = partial(pydantic_ai_structure, provider)
for name, make in {
    "chat": ChatOpenAI,
    "responses": partial(ChatOpenAI, use_responses_api=True),
    "anthropic": ChatAnthropic,
}.items():
    CHECKS[f"LangChain, {name}, tools"] = partial(langchain_tools, make)
    CHECKS[f"LangChain, {name}, structure"] = partial(langchain_structure, make)
for provider in ("openai", "openai/responses", "anthropic"):
    CHECKS[f"LiteLLM, {provider}, tools"] = partial(litellm_tools, provider)
    CHECKS[f"LiteLLM, {provider}, overflow"] = partial(litellm_overflow, provider)


def main() -> None:
    litellm.suppress_debug_info, failed = True, 0
    for name, check in CHECKS.items():
        if sys.argv[1] in name:
            try:
                passed = check()
            except Exception:
                traceback.print_exc(limit=-2)
                passed = False
            print("ok    " if passed else "FAILED", name, flush=True)
            failed += not passed
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
