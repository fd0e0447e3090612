//! Checks the syntax of a JSON object, and edits its top-level fields without changing other bytes.

mod object;
mod syntax;

pub use self::object::{JsonError, Object, to_json};
