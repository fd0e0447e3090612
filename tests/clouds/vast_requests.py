"""Checks that a request has a shape that Vast.ai's SDK, `vastai` 1.9.1, would send.

The names are those in the SDK's `api` package, and the lengths are from Vast.ai's
OpenAPI file. Each check raises ValueError.
"""

import json
import operator
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any

Fields = Mapping[str, type | UnionType]

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, values: value in values,
    "notin": lambda value, values: value not in values,
}
SEARCH_OPTIONS: Fields = {
    "type": str,
    "order": list,
    "limit": int,
    "allocated_storage": int | float,
    "disable_bundling": bool,
}
CREATE_FIELDS: Fields = {
    "client_id": str,
    "image": str,
    "env": dict,
    "price": int | float | None,
    "disk": int | float,
    "label": str | None,
    "extra": str | None,
    "onstart": str | None,
    "image_login": str | None,
    "python_utf8": bool,
    "lang_utf8": bool,
    "use_jupyter_lab": bool,
    "jupyter_dir": str | None,
    "force": bool,
    "cancel_unavail": bool,
    "template_hash_id": str | None,
    "user": str | None,
    "runtype": str,
    "args": list,
    "volume_info": dict,
}
LIST_PARAMETERS: Fields = {
    "select_filters": dict,
    "select_cols": list,
    "order_by": list,
    "limit": int,
    "after_token": str,
}
LOG_FIELDS: Fields = {"tail": str | int, "filter": str, "daemon_logs": str}
LABEL_CHARACTERS = 256
# Vast.ai gives both 4,096 and 4,048, so only the smaller one is safe.
COMMAND_CHARACTERS = 4048
ENV_BYTES = 32 * 1024
PAGE_ROWS = 25


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_fields(body: Any, fields: Fields) -> None:
    require(isinstance(body, dict), "the body is not an object")
    for name, value in body.items():
        require(name in fields, f"the SDK sends no `{name}`")
        require(isinstance(value, fields[name]), f"`{name}` has the wrong type")


def check_search(body: Any) -> dict[str, Any]:
    """Returns the search's filters."""
    require(isinstance(body, dict), "the body is not an object")
    options = {name: body[name] for name in body if name in SEARCH_OPTIONS}
    check_fields(options, SEARCH_OPTIONS)
    require(body.get("type") in ("on-demand", "reserved", "bid"), "`type` is unknown")
    for key in body.get("order", []):
        is_pair = isinstance(key, list) and key[1:] in (["asc"], ["desc"])
        require(is_pair, "`order` is not a list of [field, direction]")
    return {name: body[name] for name in body if name not in SEARCH_OPTIONS}


def check_create(body: Any) -> None:
    check_fields(body, CREATE_FIELDS)
    require(body.get("client_id", "me") == "me", "`client_id` is not `me`")
    require(body.get("image"), "`image` is missing")
    require(len(body.get("label") or "") <= LABEL_CHARACTERS, "`label` is too long")
    arguments, env = body.get("args", []), body.get("env", {})
    texts = [*arguments, *env.values()]
    require(all(isinstance(text, str) for text in texts), "`args` and `env` hold text")
    require(not arguments or body.get("runtype") == "args", "`args` needs its runtype")
    length = len(" ".join([body.get("onstart") or "", *arguments]))
    require(length <= COMMAND_CHARACTERS, "`onstart` and `args` are too long")
    require(len(json.dumps(env)) <= ENV_BYTES, "`env` is too long")


def check_list(query: dict[str, str]) -> dict[str, Any]:
    """Returns the list's parameters, of which all but the token are JSON."""
    parameters: dict[str, Any] = {
        name: text if name == "after_token" else json.loads(text)
        for name, text in query.items()
    }
    check_fields(parameters, LIST_PARAMETERS)
    require(0 < parameters.get("limit", 1) <= PAGE_ROWS, "`limit` is out of range")
    for key in parameters.get("order_by", []):
        check_fields(key, {"col": str, "dir": str})
    return parameters


def matches(row: dict[str, Any], filters: dict[str, Any]) -> bool:
    """Returns whether a row passes filters such as `{"num_gpus": {"eq": 1}}`."""
    results = []
    for name, conditions in filters.items():
        require(name in row, f"`{name}` is not a field to filter on")
        require(isinstance(conditions, dict), f"`{name}` has no comparison")
        for comparison, wanted in conditions.items():
            require(comparison in COMPARISONS, f"`{comparison}` is not a comparison")
            takes_list = comparison in ("in", "notin")
            require(isinstance(wanted, list) == takes_list, f"`{name}` is malformed")
            # The SDK sends the numbers of a query string as text.
            if type(row[name]) in (int, float):
                wanted = list(map(float, wanted)) if takes_list else float(wanted)
            results.append(COMPARISONS[comparison](row[name], wanted))
    return all(results)
