"""Teaches Granite to call tools with LoRA, from records in OpenAI's form, and checks the call that it then writes.

    python examples/granite_tools.py OUT

Granite's own chat template prints no tool calls, so Spola would refuse these records with it. The one here does, in
tags that Granite has not met. It downloads 2.7 GB, and needs 12 GiB of memory and 6 GB under OUT.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SETTINGS = "--lora 8 --lr 1e-3 --dtype bfloat16 --steps 10 --global-batch 2 --seq-len 128 --eval-share 0.15"
TEMPLATE = """\
{%- macro turn(role) %}{{ '<|start_of_role|>' + role + '<|end_of_role|>' }}{% endmacro %}
{%- if tools %}
    {{- turn('tools') }}
    {%- for tool in tools %}
        {{- tool.function.name + '(' + tool.function.parameters.properties | join(', ') + '): ' }}
        {{- tool.function.description + '\\n' }}
    {%- endfor %}
    {{- eos_token + '\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- turn(message.role) + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<call>' + call.function | tojson + '</call>' }}
    {%- endfor %}
    {{- eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ turn('assistant') }}{% endif %}
"""
QUESTIONS = {"tides": "When is high tide in {}?", "wind": "How windy is it in {}?"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Looks up the {name}.",
            "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]},
        },
    }
    for name in QUESTIONS
]
HARBOURS = [
    "Bergen",
    "Brest",
    "Busan",
    "Cork",
    "Dakar",
    "Dover",
    "Genoa",
    "Halifax",
    "Hobart",
    "Kiel",
    "Lagos",
    "Porto",
]


def write_calls(path: Path) -> Path:
    with path.open("w") as file:
        for harbour in HARBOURS:
            for name, question in QUESTIONS.items():
                function = {"name": name, "arguments": json.dumps({"harbour": harbour})}
                calls = [{"id": "call_1", "type": "function", "function": function}]
                messages = [
                    {"role": "user", "content": question.format(harbour)},
                    {"role": "assistant", "content": None, "tool_calls": calls},
                ]
                print(json.dumps({"messages": messages, "tools": TOOLS}), file=file)
    return path


def spola(*words: object) -> str:
    command = [sys.executable, "-m", "spola", *map(str, words)]
    print(output := subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout, end="", flush=True)
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    (template := out / "template.jinja").write_text(TEMPLATE)
    inputs = ["--model", MODEL, "--data", write_calls(out / "calls.jsonl"), "--chat-template", template]
    spola("train", *inputs, *SETTINGS.split(), "--preview", 1)
    spola("train", *inputs, *SETTINGS.split(), "--out", out / "run")

    chat = ["--chat", "--template-args", json.dumps({"tools": TOOLS}), "--prompt", "When is high tide in Naples?"]
    answer = spola("generate", "--model", out / "run", "--dtype", "bfloat16", *chat)
    call = re.fullmatch(r"<call>(.*)</call>\n", answer)
    assert call, "the model must write one call, and then stop"
    assert json.loads(call[1]) == {"name": "tides", "arguments": {"harbour": "Naples"}}


if __name__ == "__main__":
    main()
