-- How far each gateway has billed each sidecar's finished requests, so that a repeated report is not billed again.
CREATE TABLE billing_marks (
    -- The gateway that did the billing.
    gateway TEXT NOT NULL,
    -- One run of a sidecar, which numbers its finished requests from 1.
    sidecar TEXT NOT NULL,
    -- The gateway that issued the requests' tickets. It differs from `gateway` only if the issuer had gone.
    issuer TEXT NOT NULL,
    -- The highest number of a request that has been billed.
    last_number BIGINT NOT NULL,
    -- Unix seconds.
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (gateway, sidecar, issuer)
);
