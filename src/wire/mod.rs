//! What travels between clients, gateways and sidecars.

pub mod base_url;
pub mod choice;
pub mod cluster;
pub mod control;
pub mod decision;
pub mod error;
pub mod history;
pub mod ids;
pub mod keys;
pub mod object;
pub mod prefix;
pub mod route;
pub mod scaling;
pub mod secret;
pub mod status;
pub mod usage;

pub const AGENT: &str = concat!("usher/", env!("CARGO_PKG_VERSION"));

/// Outside text made fit for one line of a message or a log: no control characters, and cut short.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() {
        line.push('…');
    }
    line
}

#[cfg(test)]
mod tests {
    use super::excerpt;

    #[test]
    fn an_excerpt_is_one_short_line() {
        assert_eq!(excerpt(" a\nb\x1b[0m ", 20), "a b [0m");
        assert_eq!(excerpt("日本語です", 3), "日本語…");
    }
}
