-- Neither table holds a time. A gateway judges a row's age by how long its `beat` has stood still, so clocks may differ.
CREATE TABLE gateways (
    id TEXT PRIMARY KEY,
    beat BIGINT NOT NULL,
    -- JSON: its URL and its demand, and from the leader, what the scaler has decided.
    news TEXT NOT NULL
);

-- One row: the right to start and stop workers. Each new holder raises the epoch, which fences out the last.
CREATE TABLE lease (
    id BIGINT PRIMARY KEY,
    -- Empty if it has been handed back.
    holder TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    beat BIGINT NOT NULL
);
INSERT INTO lease VALUES (1, '', 0, 0);
