//! The two ways to ask for a completion.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Completions,
    Chat,
}

impl Endpoint {
    /// Its name in OpenTelemetry's GenAI conventions.
    pub fn operation(self) -> &'static str {
        match self {
            Self::Completions => "text_completion",
            Self::Chat => "chat",
        }
    }
}
