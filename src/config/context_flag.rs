//! Finds an engine's context length in the command that starts it.

/// The flags by which vLLM, SGLang, llama.cpp and TGI are given a context length.
const FLAGS: [&str; 6] = [
    "--max-model-len",
    "--max_model_len",
    "--context-length",
    "--ctx-size",
    "-c",
    "--max-total-tokens",
];
/// vLLM's suffixes, of which the lowercase ones are decimal and the uppercase ones binary.
const SUFFIXES: [(char, f64); 4] = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1_048_576.0)];

/// Returns the context length in tokens that a command sets, if it sets one.
pub(super) fn context_length(command: &[String]) -> Option<u32> {
    // One argument may hold a whole command line, as after `sh -c`.
    let words: Vec<_> = command
        .iter()
        .flat_map(|argument| argument.split_whitespace())
        .flat_map(|word| word.splitn(2, '='))
        .collect();
    // Engines obey the last of a repeated flag.
    words.windows(2).rev().find_map(|pair| match pair {
        [flag, value] if FLAGS.contains(flag) => parse_tokens(value),
        _ => None,
    })
}

/// Parses `4096`, `32k` or `32K`. Values such as 0, -1 and `auto` leave the length to the engine.
fn parse_tokens(text: &str) -> Option<u32> {
    let text = text.trim_matches(['"', '\'']);
    let (digits, factor) = SUFFIXES
        .iter()
        .find_map(|&(suffix, factor)| Some((text.strip_suffix(suffix)?, factor)))
        .unwrap_or((text, 1.0));
    let tokens = (digits.parse::<f64>().ok()? * factor).round();
    (1.0..=u32::MAX.into())
        .contains(&tokens)
        .then_some(tokens as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Group, parse};

    fn parse_group(keys: &str) -> Group {
        let text = format!(
            "[[endpoints]]\nname = 'llm'\n[[endpoints.groups]]\nname = 'a'\nprovider = 'process'\n\
             max_workers = 1\ncommand = ['vllm', '--max-model-len=8K']\n{keys}"
        );
        let config = parse(text.as_bytes(), &|_, _| None).unwrap();
        config.endpoints[0].scaling.groups[0].clone()
    }

    #[test]
    fn the_key_wins_over_the_flag_and_neither_it_nor_backend_http_changes_the_revision() {
        let plain = parse_group("");
        let with_keys = parse_group("max_model_len = 4096\nbackend = 'http'");
        assert_eq!(plain.max_model_len, Some(8192));
        assert_eq!(with_keys.max_model_len, Some(4096));
        assert_eq!(plain.revision(None, false), with_keys.revision(None, false));
    }

    #[test]
    fn each_engines_flag_is_read() {
        for (command, tokens) in [
            ("vllm|serve|--max-model-len|32768", Some(32768)),
            ("vllm|--max-model-len=32k", Some(32000)),
            ("vllm|--max_model_len|32K", Some(32768)),
            ("vllm|--max-model-len|25.6k", Some(25600)),
            ("vllm|--max-model-len|1M", Some(1 << 20)),
            ("sglang|--context-length|8192", Some(8192)),
            ("llama-server|-c|512|--ctx-size|2048", Some(2048)),
            ("tgi|--max-total-tokens=4096", Some(4096)),
            ("sh|-c|exec llama-server -c '1024'", Some(1024)),
            ("sh|-c|exec llama-server", None),
            ("llama-server|-c|0", None),
            ("vllm|--max-model-len|-1", None),
            ("vllm|--max-model-len|auto", None),
            ("vllm|--max-model-len|NaN", None),
            ("vllm|--max-model-len|99999M", None),
            ("vllm|--max-model-len", None),
        ] {
            let arguments: Vec<_> = command.split('|').map(String::from).collect();
            assert_eq!(context_length(&arguments), tokens, "{command}");
        }
    }
}
