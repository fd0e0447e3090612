//! Writes a conversation as one prompt, for APIs that take no messages.

use std::str::FromStr;

use crate::{dialect::Generation, text::choose};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Template {
    /// The turns one after another. A single prompt stays as it is.
    Plain,
    Qwen,
    Llama,
}

impl Template {
    pub fn flatten(self, request: &mut Generation) {
        // The start, what stands before and after the user's words, and what ends a reply.
        let [start, before, after, end] = match self {
            Self::Plain if request.history.is_empty() => return,
            Self::Plain => ["", "", "", "\n\n"],
            Self::Qwen => [
                "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n",
                "<|im_start|>user\n",
                "<|im_end|>\n<|im_start|>assistant\n",
                "<|im_end|>\n",
            ],
            Self::Llama => ["", "<s>[INST] ", " [/INST]", "</s>"],
        };
        let earlier = request
            .history
            .iter()
            .flat_map(|(said, reply)| [before, said, after, reply, end]);
        request.prompt = [start]
            .into_iter()
            .chain(earlier)
            .chain([before, &request.prompt, after])
            .collect();
        request.history.clear();
    }

    pub fn stop_words(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &[],
            Self::Qwen => &["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
            Self::Llama => &["<s>"],
        }
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = |template| {
            if template == Self::Qwen {
                "qwen"
            } else {
                "llama"
            }
        };
        choose("template", text, &[Self::Qwen, Self::Llama], name)
    }
}
