-- A further column of the rows in key_usage. A row that has no units has no row here.
CREATE TABLE usage_units (
    hour_start BIGINT NOT NULL,
    key_name TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    run BIGINT NOT NULL,
    -- The size of the requests that generate no text, in their routes' own units.
    units BIGINT NOT NULL,
    PRIMARY KEY (hour_start, key_name, endpoint, run)
);
