//! Makes untrusted text safe to quote in an error or a log.

/// Returns `text` as one line: trimmed, with spaces for control characters, and cut off with `…`
/// after `max_chars`.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let mut chars = text
        .trim()
        .chars()
        .map(|c| if c.is_control() { ' ' } else { c });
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
