//! Reads the query string of a request to the admin API.

use http::Uri;

use crate::{
    protocol::error::{ApiError, Cause},
    text::{excerpt, suggest},
};

/// One parameter that a route accepts.
pub struct Parameter {
    name: &'static str,
    /// The decoded value, or `None` if the request left the parameter out.
    text: Option<String>,
}

impl Parameter {
    /// Parses the value, if there is one. A refusal names the parameter.
    pub fn parse<T>(self, parser: fn(&str) -> Result<T, String>) -> Result<Option<T>, ApiError> {
        let Some(text) = self.text else {
            return Ok(None);
        };
        match parser(&text) {
            Ok(value) => Ok(Some(value)),
            Err(why) => Err(Cause::InvalidRequest.because(format!("{}: {why}", self.name))),
        }
    }
}

/// Returns the parameters called `names`, in that order. Any other name in the query is refused,
/// because ignoring a mistyped filter would give wrong figures.
pub fn parameters<const N: usize>(
    uri: &Uri,
    names: [&'static str; N],
) -> Result<[Parameter; N], ApiError> {
    let mut parameters = names.map(|name| Parameter { name, text: None });
    let query = uri.query().unwrap_or_default();
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
        let Some(index) = names.iter().position(|known| *known == name) else {
            return Err(Cause::InvalidRequest.because(format!(
                "unknown parameter `{}`; {}",
                excerpt(&name, 60),
                suggest(&name, &names)
            )));
        };
        parameters[index].text = Some(value.into_owned());
    }
    Ok(parameters)
}
