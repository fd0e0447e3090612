"""A stock JWT library can read and verify a ticket."""

import jwt
import pytest
import requests

REQUIRED_CLAIMS = ["aud", "iss", "sub", "jti", "iat", "exp", "endpoint", "cost"]


def test_a_ticket_verifies_from_the_jwks_and_from_the_pem(pool):
    pool.add_simulated_worker()
    gateway = pool.gateway
    [worker_id] = gateway.worker_values("id")
    ticket = gateway.ticket(cost=16)
    token = ticket["signature"]
    jwks = jwt.PyJWKClient(f"{gateway.url}/.well-known/jwks.json")
    key_from_jwks = jwks.get_signing_key_from_jwt(token)
    key_from_pem = requests.get(f"{gateway.url}/pubkey/").text

    for key in [key_from_jwks, key_from_pem]:
        claims = jwt.decode(
            token,
            key,
            algorithms=["EdDSA"],
            audience=worker_id,
            options={"require": REQUIRED_CLAIMS},
        )
        assert claims["endpoint"] == "llm"
        assert claims["cost"] == 16
        assert claims["exp"] == ticket["expires_at"]
    with pytest.raises(jwt.InvalidAudienceError):
        jwt.decode(
            token, key_from_jwks, algorithms=["EdDSA"], audience="another-worker"
        )
