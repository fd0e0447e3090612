//! Checks the syntax of a JSON object, and edits its top-level fields without changing its values.
//!
//! usher passes request bodies on to engines. Parsing a body fully and writing it out again would
//! cost time on long prompts, and could change how numbers are written.

mod object;
mod syntax;

pub use self::object::{JsonError, Object, to_json};
