//! Helpers for text that people type and read: matching names against a list, quoting input in
//! messages, and hiding secrets.

mod choice;
mod excerpt;
mod mask;

pub use self::{
    choice::{choose, most_similar, suggest},
    excerpt::excerpt,
    mask::{MASK, mask_secrets},
};
