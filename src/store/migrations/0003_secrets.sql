-- Keys that are made on first use and have to outlast a restart, other than the signing key.
CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    -- In unpadded URL-safe base64.
    value TEXT NOT NULL
);
