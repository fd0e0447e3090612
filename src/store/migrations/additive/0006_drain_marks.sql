-- One row for each worker that an operator has drained. Undoing the drain deletes the row.
CREATE TABLE drain_marks (
    -- What the worker is known by across restarts: its id, or for a bare engine its URL.
    -- A loopback URL is followed by the gateway's host name.
    worker TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    -- When a gateway last had the worker, in Unix seconds. Old rows are deleted.
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (worker, endpoint)
);
INSERT INTO revisions VALUES ('drain_marks', 0);
