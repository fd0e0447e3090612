"""Validates calls and replies against RunPod's OpenAPI file for its REST API v2.

The file is RunPod's, so it is not in this repository but in the folder $OUTSIDE_DATA.
Each check raises ValueError.
"""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from calls import Call, Reply

SPEC_FILE = Path(
    os.environ.get("OUTSIDE_DATA", "/not-set"), "data/openapi/runpod-v2.json"
)
MISSING_SPEC = f"$OUTSIDE_DATA does not lead to {SPEC_FILE.name}"
# RunPod added pages to its list after this file was made.
NEWER_PARAMETERS = {"/v2/pods": {"cursor", "limit"}}


def check_call(call: Call) -> None:
    operation = _operation(call)
    schemas = {
        parameter["name"]: parameter["schema"]
        for parameter in map(_resolved, operation.get("parameters", []))
        if parameter["in"] == "query"
    }
    for name, text in call.query.items():
        if name in schemas:
            _validate(_parameter_value(text, schemas[name]), schemas[name], name)
        elif name not in NEWER_PARAMETERS.get(call.path, ()):
            raise ValueError(f"there is no parameter `{name}`")
    if body := operation.get("requestBody"):
        _validate(call.json(), body["content"]["application/json"]["schema"], "body")
    elif call.body:
        raise ValueError("this call takes no body")


def check_reply(call: Call, reply: Reply) -> None:
    responses = _operation(call)["responses"]
    response = _resolved(responses.get(str(reply.status), responses["default"]))
    if "content" not in response:
        if reply.body:
            raise ValueError(f"a {reply.status} has no body")
    elif content := response["content"].get(reply.content_type):
        body = reply.body.decode() if isinstance(reply.body, bytes) else reply.body
        _validate(body, content["schema"], "reply")
    else:
        raise ValueError(f"a {reply.status} is never {reply.content_type}")


@functools.cache
def _spec() -> Any:
    return json.loads(SPEC_FILE.read_text())


def _operation(call: Call) -> Any:
    for template, operations in _spec()["paths"].items():
        is_match = re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), call.path)
        if is_match and call.method.lower() in operations:
            return operations[call.method.lower()]
    raise ValueError("the OpenAPI file has no such operation")


def _resolved(part: Any) -> Any:
    """Returns what the part refers to, or the part itself if it is no reference."""
    if "$ref" not in part:
        return part
    return functools.reduce(dict.__getitem__, part["$ref"].split("/")[1:], _spec())


def _parameter_value(text: str, schema: Any) -> Any:
    kind = _resolved(schema).get("type")
    if kind == "array":
        return text.split(",")
    return json.loads(text) if kind in ("integer", "boolean") else text


def _validate(value: Any, schema: Any, what: str) -> None:
    # References start at the root, so the root has to hold the components.
    validator = Draft202012Validator(schema | {"components": _spec()["components"]})
    if error := best_match(validator.iter_errors(value)):
        raise ValueError(f"{what}{error.json_path[1:]}: {error.message}")
