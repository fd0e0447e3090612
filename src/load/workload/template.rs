//! Chat templates, which write a conversation as one prompt for APIs that take no list of messages.

use std::str::FromStr;

use crate::{dialect::GenerationRequest, text::choose};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Template {
    /// The turns follow one another, with only a blank line after each reply. A single prompt stays
    /// as it is.
    Plain,
    /// ChatML, as Qwen's models use it.
    Qwen,
    /// The `[INST]` markers of Llama 2.
    Llama,
}

/// The text that a template puts around the messages.
struct Markers {
    start: &'static str,
    before_prompt: &'static str,
    after_prompt: &'static str,
    after_reply: &'static str,
}

impl Template {
    /// Moves the request's history into its prompt, with this template's markers.
    pub fn apply(self, request: &mut GenerationRequest) {
        if self == Self::Plain && request.history.is_empty() {
            return;
        }
        let Markers {
            start,
            before_prompt,
            after_prompt,
            after_reply,
        } = self.markers();
        let mut text = String::from(start);
        for (prompt, reply) in &request.history {
            text.extend([before_prompt, prompt, after_prompt, reply, after_reply]);
        }
        text.extend([before_prompt, &request.prompt, after_prompt]);
        request.prompt = text;
        request.history.clear();
    }

    /// Returns the markers that end a reply or open another turn, for an engine that does not stop
    /// at them by itself.
    pub fn stop_words(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &[],
            Self::Qwen => &["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
            // `<s>` opens each turn, so a model that writes it has gone past its reply.
            Self::Llama => &["<s>"],
        }
    }

    fn markers(self) -> Markers {
        match self {
            Self::Plain => Markers {
                start: "",
                before_prompt: "",
                after_prompt: "",
                after_reply: "\n\n",
            },
            Self::Qwen => Markers {
                start: "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n",
                before_prompt: "<|im_start|>user\n",
                after_prompt: "<|im_end|>\n<|im_start|>assistant\n",
                after_reply: "<|im_end|>\n",
            },
            Self::Llama => Markers {
                start: "",
                before_prompt: "<s>[INST] ",
                after_prompt: " [/INST]",
                after_reply: "</s>",
            },
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Qwen => "qwen",
            Self::Llama => "llama",
        }
    }
}

/// Parses the value of `--template`. Leaving that flag out is the way to choose
/// [`Template::Plain`].
impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        choose("template", text, &[Self::Qwen, Self::Llama], Self::name)
    }
}
