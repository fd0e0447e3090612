//! Reads one name out of a fixed list, as people type it.

use super::excerpt::excerpt;

/// Finds `text` among the options, whatever its letter case and punctuation: `llama.cpp` is `llama-cpp`.
pub fn choose<T: Copy>(
    what: &str,
    text: &str,
    options: &[T],
    name: fn(T) -> &'static str,
) -> Result<T, String> {
    options
        .iter()
        .copied()
        .find(|&option| letters(name(option)) == letters(text))
        .ok_or_else(|| {
            let names: Vec<_> = options.iter().map(|&option| name(option)).collect();
            format!(
                "unknown {what} `{}`; {}",
                excerpt(text, 60),
                suggest(text, &names)
            )
        })
}

/// The end of a sentence about a wrong name: the nearest right one or, if none is near, all of them.
pub fn suggest(wrong: &str, names: &[&str]) -> String {
    let wrong = letters(&excerpt(wrong, 60));
    let scored = names
        .iter()
        .map(|name| (strsim::jaro_winkler(&wrong, &letters(name)), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.8 => format!("did you mean `{name}`?"),
        _ => format!("use one of {}", names.join(", ")),
    }
}

fn letters(text: &str) -> String {
    text.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|c| c.to_ascii_lowercase())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_the_name_and_a_far_one_gets_the_list() {
        let pick = |text| choose("policy", text, &["balanced", "round-robin"], |name| name);
        assert_eq!(pick("Round_Robin"), Ok("round-robin"));
        assert_eq!(
            pick("balnced").unwrap_err(),
            "unknown policy `balnced`; did you mean `balanced`?"
        );
        assert_eq!(
            pick("xyz").unwrap_err(),
            "unknown policy `xyz`; use one of balanced, round-robin"
        );
    }
}
