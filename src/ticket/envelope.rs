//! The two ways in which a client can put its ticket in a request's body.
//!
//! In the envelope form, the body is `{"auth_data": TICKET, "payload": REQUEST}`. In the flat form,
//! the ticket's fields are merged into the request's own top level. Either way usher reads only
//! the ticket's `signature` field. Despite its name, it holds the whole signed ticket.

use bytes::Bytes;

use crate::{
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        route::Ticket,
    },
};

/// Wraps a request's body in the envelope form. The body comes and goes as pieces, so that a long
/// prompt is not copied.
pub fn wrap_in_envelope(ticket: &serde_json::Value, mut payload: Vec<Bytes>) -> Vec<Bytes> {
    payload.insert(0, format!(r#"{{"auth_data":{ticket},"payload":"#).into());
    payload.push("}".into());
    payload
}

/// Splits a body of either form into the ticket's `signature` field, if the body has one, and the
/// request for the engine.
pub fn take_ticket(mut body: Object) -> Result<(Option<String>, Object), ApiError> {
    if let Some(ticket) = body.child("auth_data")? {
        let signature = read_signature(&ticket)?;
        let Some(payload) = body.child("payload")? else {
            return Err(Cause::InvalidRequest
                .because("`auth_data` needs a `payload` beside it, holding the request"));
        };
        return Ok((signature, payload));
    }
    let signature = read_signature(&body)?;
    if signature.is_some() {
        for field in Ticket::FIELDS {
            body.remove(field);
        }
    }
    Ok((signature, body))
}

fn read_signature(ticket: &Object) -> Result<Option<String>, ApiError> {
    ticket
        .get("signature", "the string that /route/ returned")
        .map_err(|error| Cause::InvalidTicket.because(error.to_string()))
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
        let flat = r#"{"url":"u","endpoint":"e","cost":1,"inputs":"hi",
            "reqnum":1,"request_idx":1,"expires_at":1,"signature":"s"}"#;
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
