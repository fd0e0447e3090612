-- What has been spent or reserved at each hosted fallback, by the day. Old days are deleted.
CREATE TABLE fallback_spend (
    -- The start of a day in UTC, in Unix seconds.
    day_start BIGINT NOT NULL,
    fallback TEXT NOT NULL,
    -- An API key's name, or '' for the total of all keys.
    key_name TEXT NOT NULL,
    nanodollars BIGINT NOT NULL,
    PRIMARY KEY (day_start, fallback, key_name)
);
