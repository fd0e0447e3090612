//! Writes the body of a load-test request, and prints raw traffic for `--print frames`.

use std::io::Write;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    options::{RequestOptions, TicketForm},
    redact::ReplyRedactor,
};
use crate::{
    dialect::{GenerationRequest, Generator},
    json::to_json,
    protocol::route::Ticket,
};

/// Turns requests into bodies as the user's options say.
pub struct RequestEncoder {
    pub options: RequestOptions,
    pub redactor: ReplyRedactor,
}

impl RequestEncoder {
    /// Returns the JSON body of `request` in `dialect` (an engine's API), as one chunk, and prints
    /// it for `--print frames`. It includes the user's extra fields, and the `--static-token` if
    /// there is one, or else the ticket if `--ticket-form` puts it in the body.
    pub fn body(
        &self,
        dialect: &dyn Generator,
        request: &GenerationRequest,
        model: Option<&str>,
        ticket: Option<&Ticket>,
    ) -> Vec<Bytes> {
        let mut body = Value::from(dialect.encode(request, model));
        if let Some(extra_body) = &self.options.extra_body {
            merge_patch(&mut body, extra_body);
        }
        // The body is printed before the token or the ticket is added to it.
        if self.options.show_frames {
            self.print_raw("sent", &to_json(&body));
        }

        if let Some(token) = &self.options.static_token {
            body["token"] = token.expose().into();
        } else if let Some(ticket) = ticket {
            match self.options.ticket_form {
                TicketForm::Header => {}
                TicketForm::Flat => merge_patch(&mut body, &json!(ticket)),
                TicketForm::Envelope => body = json!({"auth_data": ticket, "payload": body}),
            }
        }
        vec![to_json(&body).into()]
    }

    /// Prints `bytes` on one line after `label`, with control characters escaped and the user's
    /// secrets redacted.
    pub fn print_raw(&self, label: &str, bytes: &[u8]) {
        let escaped = String::from_utf8_lossy(bytes).escape_debug().to_string();
        // JSON is full of quotes, and is easier to read without their backslashes.
        let text = self.redactor.redact(escaped.replace("\\\"", "\""));
        // Unlike `println!`, this does not panic if standard output is closed.
        let _ = writeln!(std::io::stdout(), "{label}: {text}");
    }
}

/// Applies `patch` to `body` as in RFC 7396: objects merge key by key, and `null` removes a key.
fn merge_patch(body: &mut Value, patch: &Value) {
    let (Some(fields), Some(patch_fields)) = (body.as_object_mut(), patch.as_object()) else {
        *body = patch.clone();
        return;
    };
    for (name, value) in patch_fields {
        if value.is_null() {
            fields.shift_remove(name);
        } else {
            merge_patch(fields.entry(name).or_insert(Value::Null), value);
        }
    }
}
