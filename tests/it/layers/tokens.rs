//! Splits Rust source into tokens, just well enough to find the paths in it.

/// Returns the words, each `::` and each punctuation mark, without the comments and literals.
pub fn tokenize(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        if let Some(length) = ignored_length(text) {
            text = &text[length..];
            continue;
        }
        let length = if text.starts_with("::") {
            2
        } else {
            let word_end = text.find(|c: char| !c.is_alphanumeric() && c != '_');
            word_end.unwrap_or(text.len()).max(first.len_utf8())
        };
        let (token, rest) = text.split_at(length);
        tokens.push(token);
        text = rest;
    }
    tokens
}

/// Tells whether a token is an identifier or a keyword.
pub fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
}

/// Returns the length of the space, comment or literal that the text starts with, if it does.
fn ignored_length(text: &str) -> Option<usize> {
    if let Some(length) = raw_string_length(text) {
        return Some(length);
    }
    let mut chars = text.chars();
    let first = chars.next()?;
    let second = chars.next().unwrap_or(' ');
    let third = chars.next().unwrap_or(' ');
    match (first, second, third) {
        _ if first.is_whitespace() => Some(first.len_utf8()),
        ('/', '/', _) => Some(length_through(text, 2, "\n")),
        ('/', '*', _) => Some(length_through(text, 2, "*/")),
        ('\'', '\\', _) => Some(length_through(text, 3, "'")),
        ('\'', character, '\'') => Some(character.len_utf8() + 2),
        ('"', ..) => string_length(text),
        _ => None,
    }
}

fn raw_string_length(text: &str) -> Option<usize> {
    let after_prefix = text.strip_prefix('r').or_else(|| text.strip_prefix("br"))?;
    let content = after_prefix.trim_start_matches('#').strip_prefix('"')?;
    let hashes = "#".repeat(after_prefix.len() - content.len() - 1);
    Some(length_through(
        text,
        text.len() - content.len(),
        &format!("\"{hashes}"),
    ))
}

fn string_length(text: &str) -> Option<usize> {
    let mut chars = text.char_indices().skip(1);
    while let Some((offset, character)) = chars.next() {
        match character {
            '"' => return Some(offset + 1),
            '\\' => {
                chars.next();
            }
            _ => {}
        }
    }
    None
}

/// Returns the length of the text up to and including the first `end` at or after offset `from`.
fn length_through(text: &str, from: usize, end: &str) -> usize {
    text[from..]
        .find(end)
        .map_or(text.len(), |offset| from + offset + end.len())
}
