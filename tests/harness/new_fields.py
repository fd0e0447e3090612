"""The fields that the admin API's keys and usage have gained since the release."""

# The fields of an API key that are new since the release, and whose default is None.
NEW_FIELDS = [
    "team",
    "dollars_per_day",
    "dollars_per_month",
    "tokens_per_day",
    "tokens_per_month",
    "previous_secret_expires_at",
]


def with_new_fields(keys: list[dict[str, object]]) -> list[dict[str, object]]:
    """Returns the keys, with the default in each new field that they lack."""
    defaults = {**dict.fromkeys(NEW_FIELDS), "allow_fallback": True}
    return [{**defaults, **key} for key in keys]


def with_new_columns(rows: list[dict[str, object]]) -> list[dict[str, object]]:
    """Returns rows of usage, with the empty value in each new column that they lack."""
    empty = {"team": None, "cached_tokens": 0, "estimated_tokens": 0, "units": 0}
    return [{**empty, **row} for row in rows]
