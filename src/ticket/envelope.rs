//! The two ways in which a ticket rides in a request body.

use bytes::Bytes;

use crate::{
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::Ticket,
    },
};

/// Wraps the pieces of a request's body.
pub fn envelope(ticket: &serde_json::Value, mut payload: Vec<Bytes>) -> Vec<Bytes> {
    payload.insert(0, format!(r#"{{"auth_data":{ticket},"payload":"#).into());
    payload.push("}".into());
    payload
}

/// Splits a body into the ticket's signature, if it holds one, and what is left for the engine.
pub fn take_ticket(mut body: Object) -> Result<(Option<String>, Object), ApiError> {
    if let Some(ticket) = body.child("auth_data")? {
        let missing = || {
            Cause::InvalidRequest
                .because("`auth_data` needs a `payload` beside it, holding the request")
        };
        return Ok((
            signature(&ticket)?,
            body.child("payload")?.ok_or_else(missing)?,
        ));
    }
    let signature = signature(&body)?;
    if signature.is_some() {
        Ticket::FIELDS.iter().for_each(|field| body.remove(field));
    }
    Ok((signature, body))
}

fn signature(ticket: &Object) -> Result<Option<String>, ApiError> {
    ticket
        .get("signature", "the string that /route/ returned")
        .map_err(|e| Cause::InvalidTicket.because(e.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(body: &'static str) -> Result<(Option<String>, Bytes), Cause> {
        let (signature, rest) =
            take_ticket(Object::parse(body.into()).unwrap()).map_err(|error| error.cause)?;
        Ok((signature, rest.into_bytes()))
    }

    #[test]
    fn both_forms_leave_only_the_request() {
        let expected = Ok((Some("s".into()), r#"{"inputs":"hi"}"#.into()));
        let flat = r#"{"url":"u","endpoint":"e","cost":1,"inputs":"hi","reqnum":1,"request_idx":1,"expires_at":1,"signature":"s"}"#;
        assert_eq!(take(flat), expected);
        assert_eq!(
            take(r#"{"auth_data":{"signature":"s"},"session_id":null,"payload":{"inputs":"hi"}}"#),
            expected
        );
    }

    #[test]
    fn without_a_ticket_fields_of_the_same_names_belong_to_the_engine() {
        assert_eq!(
            take(r#"{"url": "u", "cost": 1}"#),
            Ok((None, r#"{"url": "u", "cost": 1}"#.into()))
        );
    }

    #[test]
    fn a_broken_envelope_is_refused() {
        assert_eq!(
            take(r#"{"auth_data":{"signature":"s"}}"#),
            Err(Cause::InvalidRequest)
        );
        assert_eq!(
            take(r#"{"auth_data":{"signature":"s"},"payload":"hi"}"#),
            Err(Cause::InvalidRequest)
        );
        assert_eq!(take(r#"{"signature":7}"#), Err(Cause::InvalidTicket));
    }
}
