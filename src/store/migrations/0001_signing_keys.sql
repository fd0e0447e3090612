CREATE TABLE signing_keys (
    id BIGINT PRIMARY KEY,
    -- The 32-byte Ed25519 seed, in unpadded URL-safe base64.
    seed TEXT NOT NULL,
    -- Unix seconds.
    created_at BIGINT NOT NULL
);
