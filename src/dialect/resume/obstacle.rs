//! The reasons why a broken stream is not resumed on another worker.

/// Why a stream cannot be resumed. Its name is the `outcome` of `usher_resumed_streams_total`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// An engine starts a grammar over, so the client would get a second, nested document.
    #[error("its output follows a grammar")]
    Grammar,
    /// The client has parsed pieces of the call, from which the model's text cannot be rebuilt.
    #[error("a tool call has begun")]
    ToolCall,
    #[error("it has several choices")]
    SeveralChoices,
    #[error("the engine cannot take up the model's reasoning")]
    Reasoning,
    #[error("the request has an option that a continuation would get wrong")]
    Option,
    #[error("the engine cannot continue an answer in this API")]
    Api,
    #[error("the engine or its chat template cannot continue an answer")]
    Engine,
    #[error("the stream has an event that usher cannot read")]
    Unreadable,
    #[error("the gateway's limits.resume_memory was used up")]
    Memory,
    #[error("no other worker with the same backend and model had a slot in time")]
    NoWorker,
    #[error("the next worker did not write the end of the output again as it was")]
    Mismatch,
    #[error("it has broken off too often")]
    TooOften,
}

impl Obstacle {
    pub const ALL: [Self; 12] = [
        Self::Grammar,
        Self::ToolCall,
        Self::SeveralChoices,
        Self::Reasoning,
        Self::Option,
        Self::Api,
        Self::Engine,
        Self::Unreadable,
        Self::Memory,
        Self::NoWorker,
        Self::Mismatch,
        Self::TooOften,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Grammar => "grammar",
            Self::ToolCall => "tool_call",
            Self::SeveralChoices => "several_choices",
            Self::Reasoning => "reasoning",
            Self::Option => "option",
            Self::Api => "api",
            Self::Engine => "engine",
            Self::Unreadable => "unreadable",
            Self::Memory => "memory",
            Self::NoWorker => "no_worker",
            Self::Mismatch => "mismatch",
            Self::TooOften => "too_often",
        }
    }
}
