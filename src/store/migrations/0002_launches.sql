-- One row. Its random id marks everything that is launched from this state.
CREATE TABLE identity (
    id BIGINT PRIMARY KEY,
    owner TEXT NOT NULL
);

-- A row is written before its worker is started, and deleted once the provider has confirmed that it is gone.
CREATE TABLE launches (
    id TEXT PRIMARY KEY,
    endpoint TEXT NOT NULL,
    -- JSON: the provider, and how to reach it.
    site TEXT NOT NULL,
    -- A digest of the group's definition.
    revision TEXT NOT NULL,
    -- The SHA-256 of its join token, in hex.
    credential TEXT NOT NULL,
    -- Dollars per hour.
    price DOUBLE PRECISION NOT NULL,
    -- Separated by commas.
    gpus TEXT NOT NULL,
    -- Unix seconds.
    created_at BIGINT NOT NULL
);
