-- The secret that each rotated API key had before its present one, which is in `api_keys`.
CREATE TABLE previous_secrets (
    key_name TEXT PRIMARY KEY,
    -- The SHA-256 of the secret, in hex.
    digest TEXT NOT NULL,
    -- When it stops working, in Unix seconds. The row stays, so that a refusal can give the reason.
    expires_at BIGINT NOT NULL
);
