//! Matches a name that someone typed against a fixed list, and suggests a fix for a wrong one.

use super::excerpt::excerpt;

/// How much of a wrong name is quoted and compared, so that a huge one costs little.
const MAX_NAME_CHARS: usize = 60;
/// The Jaro-Winkler similarity (0 to 1) above which a name is suggested. A lower value would catch
/// more typing mistakes, and also suggest more unrelated names.
const MIN_SIMILARITY: f64 = 0.8;

/// Returns the option whose `name` is `text`, ignoring letter case and punctuation, so `llama.cpp`
/// finds `llama-cpp`. `what` is the noun for an option in the error, such as "policy".
pub fn choose<T: Copy>(
    what: &str,
    text: &str,
    options: &[T],
    name: fn(T) -> &'static str,
) -> Result<T, String> {
    let wanted = normalize(text);
    for &option in options {
        if normalize(name(option)) == wanted {
            return Ok(option);
        }
    }
    let names: Vec<_> = options.iter().map(|&option| name(option)).collect();
    Err(format!(
        "unknown {what} `{}`; {}",
        excerpt(text, MAX_NAME_CHARS),
        suggest(text, &names)
    ))
}

/// Returns the advice that ends an error about a wrong name: the most similar of `names` or, if
/// none is similar, the whole list.
pub fn suggest(wrong: &str, names: &[&str]) -> String {
    match most_similar(wrong, names) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of {}", names.join(", ")),
    }
}

/// Returns the one of `names` that a wrong name was probably meant to be, if any is similar.
pub fn most_similar<'a>(wrong: &str, names: &[&'a str]) -> Option<&'a str> {
    let wrong = normalize(&excerpt(wrong, MAX_NAME_CHARS));
    let scored = names
        .iter()
        .map(|name| (strsim::jaro_winkler(&wrong, &normalize(name)), name));
    let (similarity, name) = scored.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
    (similarity > MIN_SIMILARITY).then_some(name)
}

/// Keeps only ASCII letters and digits, in lower case.
fn normalize(text: &str) -> String {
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
