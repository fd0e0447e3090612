-- Further columns of the rows in key_usage, which earlier releases write by position and so cannot gain any.
CREATE TABLE usage_details (
    hour_start BIGINT NOT NULL,
    key_name TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    run BIGINT NOT NULL,
    -- The gateway process that wrote the row. It has a run of its own for each team.
    process BIGINT NOT NULL,
    -- The team that the key was in, or '' for none.
    team TEXT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    estimated_tokens BIGINT NOT NULL,
    PRIMARY KEY (hour_start, key_name, endpoint, run)
);

-- What each gateway process's open requests hold of their budgets.
CREATE TABLE budget_holds (
    process BIGINT PRIMARY KEY,
    -- JSON: each key and team, with its tokens and dollars.
    holds TEXT NOT NULL,
    -- Unix seconds. After this time the process counts as gone.
    expires_at BIGINT NOT NULL
);
