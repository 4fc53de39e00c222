//! The item of a tool call, while its arguments arrive.

use serde::Serialize;
use serde_json::Value;

use super::tools::{INPUT, ToolName};
use crate::server::openai::fields::from_json;
use crate::server::openai::schema::random_id;

/// The most bytes of a JSON string that cannot be read yet, which is a surrogate pair.
const MAX_ESCAPE_BYTES: usize = 12;

#[derive(Clone, Serialize)]
pub struct CallIdentity {
    call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

pub struct OpenCall {
    pub id: String,
    pub identity: CallIdentity,
    pub is_custom: bool,
    arguments: String,
    /// What the client has been given: the arguments, or a custom tool's input.
    pub sent: String,
    /// How much of the input's JSON string that covers.
    decoded_bytes: usize,
}

impl OpenCall {
    pub fn new(ToolName { namespace, name }: ToolName, is_custom: bool) -> Self {
        Self {
            id: random_id(if is_custom { "ctc_" } else { "fc_" }),
            identity: CallIdentity { call_id: random_id("call_"), name, namespace },
            is_custom,
            arguments: String::new(),
            sent: String::new(),
            decoded_bytes: 0,
        }
    }

    /// Takes more of the arguments, and gives what that adds for the client.
    pub fn push(&mut self, arguments: &str, is_last: bool) -> String {
        let delta = if self.is_custom {
            self.arguments += arguments;
            if is_last { self.rest_of_input() } else { self.more_input() }.unwrap_or_default()
        } else {
            arguments.to_owned()
        };
        self.sent += &delta;
        delta
    }

    fn more_input(&mut self) -> Option<String> {
        let string = self.arguments.strip_prefix(&format!(r#"{{"{INPUT}":""#))?;
        let unread = &string[self.decoded_bytes..];
        let mut lengths = (unread.len().saturating_sub(MAX_ESCAPE_BYTES)..=unread.len()).rev();
        let (len, text) =
            lengths.find_map(|len| Some((len, serde_json::from_str(&format!("\"{}\"", unread.get(..len)?)).ok()?)))?;
        self.decoded_bytes += len;
        Some(text)
    }

    /// A model that gives the one parameter another name still means the input.
    fn rest_of_input(&self) -> Option<String> {
        let arguments: Value = from_json(&self.arguments).ok()?;
        let input = arguments.get(INPUT).or_else(|| arguments.as_object()?.values().next())?;
        let input = input.as_str().map_or_else(|| input.to_string(), str::to_owned);
        input.strip_prefix(&self.sent).map(str::to_owned)
    }
}
