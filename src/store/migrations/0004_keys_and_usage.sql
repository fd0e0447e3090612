-- Unix seconds. A new key is published for a while before it signs.
ALTER TABLE signing_keys RENAME COLUMN created_at TO signs_from;

-- The keys that `usher keys` has made. A revoked one stays, so that its name and usage are never another's.
CREATE TABLE api_keys (
    name TEXT PRIMARY KEY,
    -- The SHA-256 of its secret, in hex.
    digest TEXT NOT NULL,
    -- JSON: its endpoints, priority, limits and expiry.
    terms TEXT NOT NULL,
    -- Unix seconds.
    created_at BIGINT NOT NULL,
    revoked_at BIGINT
);

-- Each run of a gateway has rows of its own and writes them whole, so a write that is repeated counts once.
CREATE TABLE key_usage (
    -- Unix seconds.
    hour_start BIGINT NOT NULL,
    key_name TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    run BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    prompt_tokens BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    dollars DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (hour_start, key_name, endpoint, run)
);

-- Raised with every change, so that a gateway reads a table again only when it has to.
CREATE TABLE revisions (
    subject TEXT PRIMARY KEY,
    revision BIGINT NOT NULL
);
INSERT INTO revisions VALUES ('keys', 0), ('launches', 0);
