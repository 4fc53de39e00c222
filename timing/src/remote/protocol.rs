//! The messages of `docs/protocol.md`, shared with the watcher. Their JSON is stable; these types are not.

use serde::{Deserialize, Serialize};

use crate::measure::{Activity, StepKind};
use crate::requests::life::Outcome;
use crate::requests::part::Part;

pub const VERSION: u64 = 1;
pub const MOST_SPANS: usize = 2_048;

/// What a reporter sends in place of the watcher's API key. The connection is not encrypted, and this opens no route.
pub fn report_key(api_key: &str) -> String {
    let digest = hmac_sha256::HMAC::mac("stepwatch report", api_key.trim());
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Welcome {},
    Refused { reason: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening<H = Hello> {
    Hello(H),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u64,
    pub role: Role,
    pub rank: Option<usize>,
    pub ranks: Option<usize>,
    pub instance: String,
    pub now: u64,
    pub engine: Option<String>,
    /// The [`report_key`].
    pub key: Option<String>,
    pub model: Option<String>,
    pub device: Option<String>,
    pub clock: Option<Clock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Rank,
    Loop,
    Frontend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    Host,
    Device,
}

/// Any line after the first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    Alive { now: u64, dropped: Option<u32>, position: Option<Position> },
    Bye {},
    Spans { step: u64, spans: Vec<(Activity, u64)> },
    Step(Box<Step>),
    Load { running: u32, waiting: u32, kv_usage: Option<f64> },
    Arrived(Box<Arrival>),
    Admitted { request: String, at: u64, prompt_tokens: u32, cached_tokens: Option<u32> },
    Tokens { at: u64, requests: Vec<String> },
    Preempted { request: String, at: u64 },
    Ended { request: String, at: u64, outcome: Outcome },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub step: u64,
    pub done: Option<bool>,
    pub activity: Option<Activity>,
    pub collectives: Option<u32>,
    pub started: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub step: u64,
    pub kind: StepKind,
    pub rows: u32,
    pub tokens: u32,
    pub started: u64,
    pub wall_ns: u64,
    pub prep_ns: u64,
    pub prep_hidden: Option<bool>,
    pub round_trip_ns: u64,
    pub logits_ns: Option<u64>,
    pub sample_ns: Option<u64>,
    pub decode_rows: Option<u32>,
    pub decode_context: Option<u64>,
    pub prompt_context: Option<u64>,
    pub prefill: Option<Vec<String>>,
    pub decode: Option<Vec<String>>,
    pub waiting: Option<Part>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub request: String,
    pub at: u64,
    pub id: Option<String>,
    pub response_id: Option<String>,
    pub submitted: Option<u64>,
    pub prompt_tokens: Option<u32>,
}

/// Appends `message` and its newline.
pub fn encode(message: &impl Serialize, lines: &mut Vec<u8>) {
    serde_json::to_writer(&mut *lines, message).expect("every key is a string");
    lines.push(b'\n');
}
