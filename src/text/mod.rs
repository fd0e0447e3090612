//! Helpers for text that people type and read: matching names against a list, and quoting input in
//! messages.

mod choice;
mod excerpt;

pub use self::{
    choice::{choose, suggest},
    excerpt::excerpt,
};
