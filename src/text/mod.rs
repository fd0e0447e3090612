//! Helpers for text that people type and read: names from a fixed list, and quotes in messages.

mod choice;
mod excerpt;

pub use self::{
    choice::{choose, suggest},
    excerpt::excerpt,
};
