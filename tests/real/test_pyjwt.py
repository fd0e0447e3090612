"""A stock JWT library reads tickets."""

import jwt
import pytest
import requests


def test_a_ticket_verifies_from_the_jwks_and_from_the_pem(pool):
    pool.add_simulated_worker()
    ticket, worker = pool.ticket(), pool.workers()[0]["id"]
    token = ticket["signature"]
    from_jwks = jwt.PyJWKClient(f"{pool.url}/.well-known/jwks.json").get_signing_key_from_jwt(token)
    required = {"require": ["aud", "iss", "sub", "jti", "iat", "exp", "endpoint", "cost"]}

    for key in [from_jwks, requests.get(f"{pool.url}/pubkey/").text]:
        claims = jwt.decode(token, key, algorithms=["EdDSA"], audience=worker, options=required)
        assert (claims["endpoint"], claims["cost"], claims["exp"]) == ("llm", 16, ticket["expires_at"])
    with pytest.raises(jwt.InvalidAudienceError):
        jwt.decode(token, from_jwks, algorithms=["EdDSA"], audience="another-worker")
